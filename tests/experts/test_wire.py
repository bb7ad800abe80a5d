"""`--wire` and `--overlap` through the command: bytes, records, resuming, the timeline and predictions."""

import math
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pytest

from tests.support import predicting
from tests.support.command import Moerig
from tests.support.predicting import Predictor, rewrite_trace, train_small
from tests.support.timelines import Span, read_spans, select
from tests.support.training_runs import PHASES, Runner


def attributes(run: Path) -> tuple[str, int, int]:
    with h5py.File(run / "trace.h5") as trace:
        wire = trace.attrs["wire"]
        name = wire.decode() if isinstance(wire, bytes) else wire
        return name, int(trace.attrs["overlap"]), int(trace.attrs["wire_first_step"])


@pytest.mark.gpu_long
def test_fp8_sends_a_quarter_of_one_bf16_row_for_each_remote_assignment(runner: Runner) -> None:
    """A hash routes evenly, and by the token alone, so a sample of the same tokens gives every journey."""
    ranks, width, top_k, context = 4, 512, 8, 256
    ids = np.tile(np.arange(context), 40).astype("<u2")  # so every sequence holds each id once
    ids.tofile(runner.folder / "ids.bin")
    model: dict[str, Any] = {"layers": 1, "width": width, "head_size": 32, "context": context}
    model |= {
        "experts": 64,
        "top_k": top_k,
        "expert_width": 8,
        "router": "hash",
        "ranks": ranks,
        "batch": ranks,
    }
    data = runner.folder / "ids.bin"
    runner.train("run", **model, data=data, eval_tokens=context + 1, steps=1, wire="fp8", no_checkpoint=True)
    trace = runner.trace("run")
    owners = trace["routing/sample"][0, 0] // 16
    assert owners.shape == (context, top_k)
    rows = np.bincount(owners.ravel())
    assert rows.max() < 1.1 * rows.mean()

    journeys = np.array([(owners == rank).any(axis=1).sum() for rank in range(ranks)]) * (1 - np.eye(ranks))
    vector = width + width // 32
    expected = {
        "plan": ranks * ranks * 8 * (1 - np.eye(ranks)),
        "dispatch": journeys * (vector + top_k * 4),
        "combine": journeys.T * vector,
        "dispatch_backward": journeys.T * (vector + top_k * 2),
        "combine_backward": journeys * vector,
    }
    sent = trace["comm/bytes"][0, 0]
    np.testing.assert_array_equal(sent, [expected[phase] for phase in PHASES])
    ratio = 4 * (ranks - 1) * rows.sum() * width * 2 / sent.sum()
    print(f"{ratio:.3f} times fewer bytes")
    assert ratio >= 4


@pytest.mark.gpu_long
def test_every_fp8_message_is_whole_units_of_16_bytes(runner: Runner) -> None:
    """Messages lie end to end, and NCCL copies byte by byte from an address that is no multiple of 16."""
    model = {"layers": 1, "width": 384, "head_size": 32, "expert_width": 8, "ranks": 3, "batch": 3}
    runner.train("run", **model, steps=2, wire="fp8", no_checkpoint=True)
    sent = runner.trace("run")["comm/bytes"][:, :, PHASES.index("dispatch") :]
    assert (sent.sum(axis=(0, 1, 3, 4)) > 0).all()
    assert (sent % 16 == 0).all()


@pytest.mark.gpu_long
def test_each_setting_resumes_from_another_and_only_narrow_wires_move_the_loss(runner: Runner) -> None:
    constant: dict[str, Any] = {"schedule": "constant", "batch": 8}
    runner.train("whole", **constant, steps=10)
    run = runner.folder / "run"
    result = runner.train("run", **constant, steps=2, ranks=4, expert_ranks=2, overlap=4)
    assert (result["wire"], result["overlap"], attributes(run)) == ("native", 4, ("native", 4, 1))
    runner.train("run", resume=True, steps=4, ranks=4, expert_ranks=4)
    assert attributes(run) == ("native", 4, 1)
    runner.train("run", resume=True, steps=6, ranks=2, expert_ranks=1, overlap=1, recompute=True)
    assert attributes(run) == ("native", 1, 5)
    narrow: dict[str, Any] = {"wire": "fp8", "gradient_wire": "bf16", "overlap": 2}
    summary = runner.attempt("run", resume=True, steps=8, ranks=4, expert_ranks=2, **narrow).stdout
    assert "wire             fp8, overlap 2" in summary
    assert attributes(run) == ("fp8", 2, 7)
    plainer: dict[str, Any] = {"wire": "bf16", "gradient_wire": "native", "recompute=false": True}
    runner.train("run", resume=True, steps=10, ranks=3, expert_ranks=3, **plainer)

    assert runner.trace("run")["comm/expert_ranks"].tolist() == [2, 2, 4, 4, 1, 1, 2, 2, 3, 3]
    losses, expected = (runner.trace(name)["train/loss"] for name in ("run", "whole"))
    assert losses[:6] == pytest.approx(expected[:6], rel=1e-5 if runner.device == "cpu" else 2e-3)
    assert losses[6:] == pytest.approx(expected[6:], rel=5e-3)


def chunked_spans(runner: Runner) -> list[Span]:
    runner.train("run", ranks=2, batch=8, steps=8, overlap=4, timeline=True)
    return read_spans(runner.folder / "run/timeline.json")


@pytest.mark.gpu_long
def test_a_timeline_has_one_count_swap_and_every_chunk_of_a_layer(runner: Runner) -> None:
    spans, trace = chunked_spans(runner), runner.trace("run")
    order = ["dispatch", "combine", "combine backward", "dispatch backward"]
    for rank, layer in np.ndindex(2, 2):
        mine = select(spans, step=7, rank=rank, layer=layer)
        chunks = [span for span in select(mine, track="exchange stream") if "chunk" in span["what"]]
        assert [span["what"] for span in chunks] == [f"{p} chunk {n}" for p in order for n in (1, 2, 3, 4)]
        assert sum(span["bytes"] for span in chunks) == trace["comm/bytes"][6, layer, 1:, rank].sum()
        assert len(select(mine, track="count swaps")) == 1


@pytest.mark.gpu
def test_over_nccl_the_host_waits_for_no_chunk(runner: Runner) -> None:
    """Forward, the host has just waited for the counts, and must queue all chunks and their compute before it
    waits again. Backward it never catches up, and waits only to stay within 16 transfers of the device."""
    if runner.device != "cuda":
        pytest.skip("NCCL needs a GPU")
    spans = chunked_spans(runner)
    assert {span["what"] for span in select(spans, track="host waits")} <= {"plan", "device"}
    for step, rank in [(step, rank) for step in (6, 7, 8) for rank in (0, 1)]:
        waits = select(spans, track="host waits", rank=rank)
        first, second = select(waits, step=step, what="plan")
        between = [wait for wait in waits if first["end"] <= wait["ts"] < second["ts"]]
        assert len(between) <= 1  # for the next layer's counts to be ready
        mine = select(spans, step=step, rank=rank, layer=0)
        assert select(mine, track="exchange stream", what="dispatch chunk 4")
        assert select(mine, track="compute stream", what="experts")


def test_eval_and_generate_take_both(moerig: Moerig, text_run: Path) -> None:
    command = f"eval {text_run} --data {text_run.parent / 'data.txt'} --ranks 2"
    plain, narrow = (moerig.json(command + more)["loss"] for more in ("", " --wire fp8 --overlap 3"))
    assert 0 < abs(narrow - plain) < 0.01
    command = f"generate {text_run} --prompt the --tokens 20 --temperature 0 --ranks 2"
    assert moerig.output(command + " --overlap 3") == moerig.output(command)


def test_impossible_settings_are_refused(moerig: Moerig, text_run: Path) -> None:
    assert "fp8" in moerig.refusal("train --out run --data none --wire fp4")
    assert "at most 16" in moerig.refusal("train --out run --data none --overlap 17")
    predictor = Predictor(moerig.program, text_run)
    assert "native, bf16 and fp8" in predictor.refusal("--link 1GB/s --wire fp8,")
    assert "1 to 16" in predictor.refusal("--link 1GB/s --overlap 0")


@pytest.fixture(scope="module")
def even(build: Path, tmp_path_factory: pytest.TempPathFactory) -> Predictor:
    """Experts take 1.2 s, and nothing else takes time. On two ranks, every token has a row at each."""
    folder = tmp_path_factory.mktemp("even")
    routes = [(expert, expert + 4) for expert in range(4)]
    run = rewrite_trace(train_small(build, folder), folder / "even", routes, experts=1.2)
    return Predictor(build / "moerig", run)


def test_predict_lists_each_wire_and_overlap_with_its_bytes(even: Predictor) -> None:
    options = "--link 1GB/s --ranks 2 --stages 1 --wire native,bf16,fp8 --overlap 1,4"
    alone, *rows = even.answer(options)["predictions"]
    assert (alone["expert_ranks"], alone["wire"], alone["overlap"]) == (1, "native", 1)
    journey = {"native": 4 * 256 + 16 + 8, "bf16": 4 * 128 + 16 + 8, "fp8": 4 * 80}  # 66 to 74, padded to 16
    assert [(row["wire"], row["overlap"], row["exchange_bytes"]) for row in rows] == [
        (wire, overlap, predicting.LAYERS * (predicting.TOKENS * size + 2 * counts))
        for wire, size in journey.items()
        for overlap, counts in ((1, 2 * 2 * 8), (4, 4 * 2 * 8))
    ]
    assert "fp8        4" in even.text(options)


def test_predict_hides_the_shorter_of_the_link_and_the_experts(even: Predictor) -> None:
    """The batch is so large that the gradients' sums count for nothing."""
    scale = 1024
    compute, sent = 0.6 * scale, scale * predicting.LAYERS * predicting.TOKENS / 2 * (4 * 256 + 24)
    for link in (compute / 4, 4 * compute):
        rate = f"{math.ceil(sent / link) / 1e9:.12f}GB/s"
        options = f"--link {rate} --ranks 2 --expert-ranks 2 --batch {scale * predicting.BATCH} --overlap 1,8"
        in_turn, chunked = (
            row["step_seconds"] for row in even.answer(options, "--in-flight", 1)["predictions"]
        )
        behind_weight_gradients = min(link / 4, compute / 3)
        assert in_turn == pytest.approx(compute + link - behind_weight_gradients, rel=0.02)
        assert chunked == pytest.approx(max(compute, link), rel=0.02)


@pytest.mark.parametrize("change", [{"recompute": True}, {"gradient_wire": "bf16"}])
def test_predict_leaves_out_the_steps_before_a_change_of_memory_options(
    runner: Runner, change: dict[str, Any]
) -> None:
    runner.device = "cpu"
    runner.train("run", steps=8)
    for steps in (11, 14):
        runner.train("run", resume=True, steps=steps, **change)
    answer = Predictor(Path(runner.program), runner.folder / "run").answer("--link 1GB/s --ranks 2")
    assert "4 of steps 11 to 14" in answer["measured"][0]


def test_predict_takes_a_runs_own_settings_and_only_the_steps_that_had_them(runner: Runner) -> None:
    runner.device = "cpu"
    runner.train("run", ranks=2, batch=8, steps=8)
    runner.train("run", resume=True, steps=14, wire="fp8", overlap=2)
    answer = Predictor(Path(runner.program), runner.folder / "run").answer("--link 1GB/s --expert-ranks 2")
    (row,) = answer["predictions"]
    assert (row["wire"], row["overlap"]) == ("fp8", 2)
    assert "4 of steps 11 to 14" in answer["measured"][0]
    assert row["exchange_bytes"] == pytest.approx(runner.trace("run")["comm/bytes"][10:].sum() / 4, rel=0.05)
