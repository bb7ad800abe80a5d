"""Times moerig.torch.MoE, forward and backward, beside `bench layer` and the PyTorch peer's best.

Rows go to standard error and into a file as they come, and the Markdown tables to standard output at the end.
A program that fails leaves its figures "not measured", and makes the exit status 1. A missed target does not.
"""

import argparse
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import moerig.torch
from moerig._native import command_path
from tests.speed import compare_speed as speed
from tests.speed import torch_moe

SHAPES = torch_moe.LAYERS | {"cpu": torch_moe.Layer(768, 128, 256, 4, 2)}  # as `bench layer` has them
EAGER_JOBS = ("module", "own-gate", "fp32-weights")
REPEATS = 20  # as the peer has
SHARE, SPEED_UP = speed.Target(0.9), speed.Target(1)


def median_ms(work: Callable[[], object], device: str, repeats: int) -> float:
    if device == "cuda":
        return torch_moe.median_ms(work, repeats)
    return 1e3 * statistics.median(timeit.repeat(work, number=1, repeat=5))


def time_module(job: str, name: str, device: str, repeats: int = REPEATS) -> speed.Row:
    """The peer's work: the gradients of x and of every weight, from those of y and of the auxiliary loss."""
    shape, is_cast = SHAPES[name], job == "fp32-weights"
    reals = torch.bfloat16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    sizes = shape.width, shape.expert_width, shape.experts, shape.top_k
    layer = moerig.torch.MoE(*sizes, device=device, dtype=torch.float32 if is_cast else reals)
    with torch.no_grad():
        layer.router *= 1 + shape.skew * torch.arange(shape.experts, device=device)[:, None] / shape.experts
    x = torch.randn(shape.tokens, shape.width, device=device, dtype=reals, requires_grad=True)
    y_gradient, one = torch.randn_like(x), torch.ones((), device=device)
    weights, experts = (x @ layer.router.T.to(reals)).detach().float().softmax(-1).topk(shape.top_k)
    weights.requires_grad_()

    def routed() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=layer.router.dtype != reals):
            y = layer(x)
        torch.autograd.grad((y, layer.aux_loss), (x, *layer.parameters()), (y_gradient, one))

    def given() -> None:
        y = layer(x, experts=experts, weights=weights)
        torch.autograd.grad(y, (x, weights, layer.gate_up, layer.down), y_gradient)

    work = torch_moe.graphed(routed) if job == "graph" else given if job == "own-gate" else routed
    return {"shape": name, "peer": "moerig", "ms": round(median_ms(work, device, repeats), 3)}


def run_graphs(session: speed.Session, shapes: list[str]) -> None:
    """The peer's fastest row is a CUDA graph. Ours come last, as a capture that fails spoils the process."""
    try:
        for shape in shapes:
            session.keep("graph", time_module("graph", shape, "cuda"))
    except RuntimeError as error:
        session.failures.append(f"The module's CUDA graph failed: {error}")


def report(rows: list[speed.Row], shapes: list[str]) -> str:
    results = speed.Results(rows)
    shares, speed_ups = [], []
    for shape in shapes:
        bench, module, *others = (results.ours(job, shape) for job in ("layer", *EAGER_JOBS))
        share = SHARE.judge(speed.ratio(bench, module))
        if shape not in speed.LARGE_LAYERS:
            share[1:] = "", ""
        shares.append([shape, *(speed.cell(row, "ms") for row in (bench, module, *others)), *share])
        peer, graph = results.fastest(shape), results.ours("graph", shape)
        best = min(filter(None, (module, graph)), key=lambda row: row["ms"], default={})
        times = [*(speed.cell(row, "ms") for row in (module, graph, peer)), speed.cell(peer, "peer", "s")]
        speed_ups.append([shape, *times, *SPEED_UP.judge(speed.ratio(peer, best))])
    devices = sorted({row["device_name"] for row in rows if "device_name" in row})
    note = "The bench's time over the module's. With an own gate, the choices are made beforehand."
    return "\n\n".join(
        [
            f"Milliseconds, on {' and '.join(devices) or 'an unnamed device'}.",
            speed.table(
                "The module's share of `bench layer`",
                note,
                ["shape", "bench layer", "module", "own gate", "fp32 weights under autocast", *speed.JUDGED],
                shares,
            ),
            speed.table(
                "Its speed-up on the peer",
                "The time of PyTorch's fastest row over the module's faster one.",
                ["shape", "module", "as a CUDA graph", "PyTorch", "its row", *speed.JUDGED],
                speed_ups,
            ),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(speed.LAYERS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for a rehearsal")
    parser.add_argument("--peer", type=speed.existing_file, default=torch_moe.__file__)
    parser.add_argument(
        "--repeats", type=int, default=REPEATS, help="of the bench, and of the module outside a graph"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave out the peer, which takes the longest")
    parser.add_argument(
        "--rows", type=Path, default=Path("module.jsonl"), help="gets the rows, as JSON lines"
    )
    options = parser.parse_args()

    if options.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
    options.rows.parent.mkdir(parents=True, exist_ok=True)
    with options.rows.open("w") as file:
        session = speed.Session(file)
        for shape in options.shapes:  # each beside its bench, since a card's clock drifts
            bench = [command_path(), "bench", "layer", shape, "--device", options.device, "--ranks", 1]
            for row in session.run([*bench, "--repeats", options.repeats], speed.MOERIG_LIMIT_SECONDS):
                session.keep("layer", row)
            for job in EAGER_JOBS:
                session.keep(job, time_module(job, shape, options.device, options.repeats))
            torch.cuda.empty_cache()
        if not options.no_peer:
            peer = [sys.executable, options.peer, "layer", *options.shapes]
            for row in session.run(peer, speed.PEER_LIMIT_SECONDS):
                session.keep("peer", row)
        if options.device == "cuda":
            run_graphs(session, options.shapes)
    print("\n\n".join([report(session.rows, options.shapes), *session.failures]))
    return 1 if session.failures else 0


if __name__ == "__main__":
    sys.exit(main())
