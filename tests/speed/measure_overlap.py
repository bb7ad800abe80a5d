"""Measures what `--overlap` gains on a link where communication takes as long as compute.

A run through shared memory gives the compute and the bytes of a step, and so the rate of that link. The model
then trains on two hosts that tc slows to it, with and without overlap. It needs root, and two idle cores.
Run it from the root, as `python -m tests.speed.measure_overlap`.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from tests.speed.running import output, print_heading, print_row
from tests.support.slowed_hosts import SCRIPT as SLOWED_HOSTS

MODEL = "--layers 2 --width 128 --heads 4 --context 64 --batch 32 --experts 4 --top-k 2 --expert-width 1024"
STEPS, WARM_STEPS = 12, 2
BAR = 1.3


@dataclass(frozen=True)
class Run:
    """Times are medians, of a step."""

    folder: Path
    seconds: float
    compute_seconds: float
    exposed_seconds: float
    experts_share: float
    sent_bytes: float  # by one rank
    losses: list[float]


def read_run(folder: Path) -> Run:
    with h5py.File(folder / "trace.h5") as trace:
        parts = trace["compute/seconds"][WARM_STEPS:].mean(axis=2)
        experts = [name.decode() for name in trace["part"]].index("experts")
        sent = trace["comm/bytes"][WARM_STEPS:].sum() + trace["comm/allreduce_bytes"][WARM_STEPS:].sum()
        return Run(
            folder,
            seconds=statistics.median(trace["train/seconds"][WARM_STEPS:]),
            compute_seconds=statistics.median(parts.sum(axis=1)),
            exposed_seconds=statistics.median(trace["comm/exposed_seconds"][WARM_STEPS:].mean(axis=1)),
            experts_share=parts[:, experts].sum() / parts.sum(),
            sent_bytes=sent / 2 / (STEPS - WARM_STEPS),
            losses=trace["train/loss"][:].tolist(),
        )


def measure(program: Path, text: Path, folder: Path) -> float:
    """Prints the table, and gives the gain of four chunks."""
    ranks = ("--device", "cpu", "--ranks", 2)

    def train(name: str, hosts: tuple[object, ...], *more: object) -> Run:
        length = ("--steps", STEPS, "--eval-tokens", 1025, "--no-checkpoint", "--in-flight", 1)
        words = ("--data", text, "--out", folder / name, *ranks, *length, *MODEL.split(), *more)
        output(*hosts, program, "train", *words)
        return read_run(folder / name)

    fast = train("fast", ())
    rate = f"{round(8 * fast.sent_bytes / fast.compute_seconds / 1e6)}mbit"
    hosts = (SLOWED_HOSTS, "--rate", rate, "--")
    output(*hosts, program, "profile", *ranks, "--max-bytes", "2M", "--out", folder / "profile")
    print(f"Experts are {fast.experts_share:.0%} of compute, and the link is {rate}.\n")
    print_heading(
        "wire",
        "overlap",
        "step, ms",
        "compute, ms",
        "exposed, ms",
        "gain",
        "predicted, ms",
        "loss differs by",
    )
    runs = {}
    for wire, overlap in [("native", 1), ("native", 2), ("native", 4), ("native", 8), ("fp8", 1), ("fp8", 4)]:
        setting = ("--wire", wire, "--overlap", overlap)
        run = runs[wire, overlap] = train(f"{wire}-{overlap}", hosts, *setting)
        link = ("--link", folder / "profile", "--stages", 1, "--expert-ranks", 2, "--in-flight", 1)
        (row,) = json.loads(output(program, "predict", fast.folder, *link, *setting, "--json"))["predictions"]
        times = [
            f"{seconds * 1e3:.0f}" for seconds in (run.seconds, run.compute_seconds, run.exposed_seconds)
        ]
        gain, drift = (
            runs["native", 1].seconds / run.seconds,
            np.abs(np.subtract(run.losses, fast.losses)).max(),
        )
        print_row(wire, overlap, *times, f"{gain:.2f}", f"{row['step_seconds'] * 1e3:.0f}", f"{drift:.0e}")
    return runs["native", 1].seconds / runs["native", 4].seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built moerig")
    parser.add_argument("text", type=Path, help="a text file to train on")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            gain = measure(arguments.program.resolve(), arguments.text.resolve(), Path(folder))
        except RuntimeError as failure:
            sys.exit(str(failure))
    print(f"\nFour chunks alone make a step {gain:.2f} times as fast; the bar is {BAR}.")
    return 0 if gain >= BAR else 1


if __name__ == "__main__":
    sys.exit(main())
