"""Checks `moerig predict` against training on slowed links in one stage; validate_stages.py has more.

Each case trains twice on two CPU ranks: through shared memory, and as two hosts on a link that tc slows.
predict sees only the first run's trace and a profile of the slow link. It needs root, and two idle cores.
Errors are largest for micro-batches of few tokens, where fixed costs matter.
Run it from the root, as `python -m tests.speed.validate_predict`.
"""

import argparse
import json
import math
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from tests.speed.running import output, print_heading, print_row
from tests.support.slowed_hosts import SCRIPT as SLOWED_HOSTS

MEDIAN_BAR, WORST_BAR = 0.10, 0.20
STEPS, WARM_STEPS = 16, 2
REPEATS, TRIES = 2, 8
DISTURBED = 0.10
ONE_STAGE = ("--stages", 1, "--in-flight", 1)

MODELS = {
    "small": "--layers 4 --width 128 --heads 4 --context 64 --batch 12",
    "shallow": "--layers 2 --width 128 --heads 4 --context 64 --batch 8",
    "wide": "--layers 2 --width 256 --heads 4 --context 128 --batch 4",
}


@dataclass(frozen=True)
class Case:
    rate: str
    model: str
    experts: int
    top_k: int
    expert_width: int
    more: str = ""

    def options(self) -> list[str]:
        experts = f"--experts {self.experts} --top-k {self.top_k} --expert-width {self.expert_width}"
        return f"{MODELS[self.model]} {experts} {self.more}".split()


# Fixed before the model was written. Add cases if need be, but never drop or change one that misses.
CASES = [
    Case("1gbit", "shallow", 4, 4, 3072),
    Case("400mbit", "shallow", 4, 4, 3072),
    Case("1gbit", "shallow", 4, 2, 2048),
    Case("1gbit", "wide", 8, 4, 1024),
    Case("1gbit", "small", 4, 2, 256),
    Case("400mbit", "shallow", 2, 1, 4096),
    Case("400mbit", "shallow", 3, 2, 2048),
    Case("400mbit", "small", 16, 4, 128),
    Case("400mbit", "small", 4, 2, 256, "--micro-batch 2"),
    Case("400mbit", "small", 4, 2, 128, "--expert-ranks 1"),
    Case("200mbit", "shallow", 8, 2, 1024),
    Case("200mbit", "wide", 4, 1, 512),
    Case("200mbit", "small", 32, 8, 64),
    Case("100mbit", "shallow", 8, 2, 512),
    Case("100mbit", "small", 4, 2, 256),
    Case("100mbit", "shallow", 8, 1, 128),
    # The model's term for a shaped link's burst was drawn from those above. These test it independently.
    Case("300mbit", "small", 8, 2, 256, "--micro-batch 1"),
    Case("600mbit", "wide", 6, 3, 512, "--micro-batch 1"),
    Case("150mbit", "shallow", 16, 2, 256, "--micro-batch 2"),
    Case("600mbit", "shallow", 2, 2, 4096),
    # For shares above 90%.
    Case("50mbit", "shallow", 8, 1, 128),
    Case("50mbit", "shallow", 4, 2, 64),
]


@dataclass(frozen=True)
class Result:
    measured: float
    measured_share: float
    predicted: float
    low: float
    high: float
    predicted_share: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def step_seconds(run: Path) -> float:
    with h5py.File(run / "trace.h5") as trace:
        return float(statistics.median(trace["train/seconds"][WARM_STEPS:]))


def attention_seconds(run: Path) -> float:
    """The slowest rank's. A link or a setting adds little to this work, so it shows the cores' speed."""
    with h5py.File(run / "trace.h5") as trace:
        return float(np.median(trace["compute/seconds"][WARM_STEPS:, 0].max(axis=-1)))


def disturbance(run: Path, calm_attention_seconds: float) -> float:
    """The part of its step that a run lost to slow cores, against another of the same model and batch."""
    with h5py.File(run / "trace.h5") as trace:
        compute = float(np.median(trace["compute/seconds"][WARM_STEPS:].sum(axis=1).max(axis=-1)))
    return compute * (1 - calm_attention_seconds / attention_seconds(run)) / step_seconds(run)


class Trial(NamedTuple):
    name: str
    rate: str | None
    case: Case


@dataclass(frozen=True)
class Rig:
    """Runs the program. What is already in `folder` is not measured again."""

    program: Path
    text: Path
    folder: Path
    profiled_bytes: str = "4M"
    traced_ranks: int = 2
    repeats: int = 1
    tries: int = 1

    def run(self, rate: str | None, *words: object) -> str:
        hosts = [] if rate is None else [SLOWED_HOSTS, "--rate", rate, "--"]
        return output(*hosts, self.program, *words)

    def once(self, name: str, rate: str | None, *words: object) -> Path:
        ranks = self.traced_ranks if rate is None else 2
        out = self.folder / name
        if not (out / "done").exists():
            self.run(rate, *words, "--device", "cpu", "--ranks", ranks, "--out", out, "--force")
            (out / "done").touch()
        return out

    def profile(self, rate: str) -> Path:
        return self.once(f"profile-{rate}", rate, "profile", "--max-bytes", self.profiled_bytes)

    def train(self, trial: Trial, number: int) -> Path:
        length = ("--steps", STEPS, "--eval-tokens", 1025, "--no-checkpoint")
        words = ("train", "--data", self.text, *length, *ONE_STAGE, *trial.case.options())
        return self.once(trial.name + (f"-{number}" if number > 1 else ""), trial.rate, *words)

    def fastest(self, trials: list[Trial], calm: float = math.inf) -> list[Path]:
        """The fastest run of each trial, since a disturbance only ever slows one. Trials take turns, as a
        disturbance lasts for seconds. Beyond `repeats`, those that slow cores held up are made again,
        whatever was predicted, and with them the traced one, so that it has as many chances of calm.
        `calm` is the least time that attention is known to take."""
        runs: dict[Trial, list[Path]] = {trial: [] for trial in trials}
        kept: dict[Trial, Path] = {}
        for turn in range(max(self.repeats, self.tries)):
            calm = min([calm, *map(attention_seconds, kept.values())])
            due = [one for one in trials if turn < self.repeats or disturbance(kept[one], calm) > DISTURBED]
            for trial in trials:
                if trial in due or (due and trial.rate is None):
                    runs[trial].append(self.train(trial, len(runs[trial]) + 1))
                    kept[trial] = min(runs[trial], key=step_seconds)
        return list(kept.values())

    def check(self, name: str, case: Case) -> Result:
        profile = self.profile(case.rate)
        traced = Trial(f"{name}-fast" if self.traced_ranks == 2 else f"{name}-alone", None, case)
        fast, slow = self.fastest([traced, Trial(f"{name}-slow", case.rate, case)])
        with h5py.File(slow / "trace.h5") as trace:
            seconds = trace["train/seconds"][WARM_STEPS:]
            share = trace["comm/exposed_seconds"][WARM_STEPS:].mean() / seconds.mean()
            groups = int(trace.attrs["expert_ranks"])
        layout = (*ONE_STAGE, "--expert-ranks", groups)
        answer = self.run(None, "predict", fast, "--link", profile, *layout, "--json")
        (row,) = json.loads(answer)["predictions"]
        predicted = (row[key] for key in ("step_seconds", "low", "high", "comm_share"))
        return Result(step_seconds(slow), share, *predicted)


HEADINGS = ("link", "model", "experts", "k", "share", "predicted share", "step, ms", "predicted, ms", "error")


def print_result(case: Case, result: Result) -> None:
    print_row(
        case.rate,
        f"{case.model} `{case.more}`" if case.more else case.model,
        f"{case.experts} x {case.expert_width}",
        case.top_k,
        f"{result.measured_share:.0%}",
        f"{result.predicted_share:.0%}",
        f"{result.measured * 1e3:.0f}",
        f"{result.predicted * 1e3:.0f} ({result.low * 1e3:.0f} to {result.high * 1e3:.0f})",
        f"{result.error:+.1%}",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built moerig")
    parser.add_argument("text", type=Path, help="a text file to train on")
    parser.add_argument("folder", type=Path, help="for the runs; those already in it are kept")
    parser.add_argument("--first", type=int, default=len(CASES), metavar="N", help="stop after N cases")
    parser.add_argument("--from-one-rank", action="store_true", help="predict from a run on one rank")
    parser.add_argument("--tries", type=int, default=TRIES, metavar="N", help="of a disturbed run, at most")
    arguments = parser.parse_args()
    paths = (arguments.program.resolve(), arguments.text.resolve(), arguments.folder.resolve())
    if arguments.from_one_rank:  # whose attention cannot be compared with that of two
        rig = Rig(*paths, traced_ranks=1, repeats=REPEATS)
    else:
        rig = Rig(*paths, repeats=REPEATS, tries=arguments.tries)
    rig.folder.mkdir(parents=True, exist_ok=True)

    print_heading(*HEADINGS)
    results = []
    for index, case in enumerate(CASES[: arguments.first]):
        results.append(rig.check(f"case-{index}", case))
        print_result(case, results[-1])
    errors = [abs(result.error) for result in results]
    shares = [result.measured_share for result in results]
    inside = sum(result.low <= result.measured <= result.high for result in results)
    print(
        f"\n{len(results)} cases, with shares from {min(shares):.0%} to {max(shares):.0%}: the error is "
        f"{statistics.median(errors):.1%} at the median and {max(errors):.1%} at worst, and {inside} lie "
        "within their range."
    )
    return 0 if statistics.median(errors) <= MEDIAN_BAR and max(errors) <= WORST_BAR else 1


if __name__ == "__main__":
    sys.exit(main())
