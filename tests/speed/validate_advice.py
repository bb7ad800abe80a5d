"""Checks the advice of `moerig predict` against training on slowed links, and prints Markdown tables.

Each case trains on two CPU ranks with default settings through shared memory, then as two hosts on a link
that tc slows, with a spread of settings and with predict's choices. predict sees only the first run's trace
and a profile of the slow link. It needs root, and two idle cores.
The costs of overlap and of rounding were modelled after the first six cases, so those do not test them.
Run it from the root, as `python -m tests.speed.validate_advice`.
"""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from tests.speed.running import print_heading, print_row
from tests.speed.validate_predict import (
    MEDIAN_BAR,
    ONE_STAGE,
    REPEATS,
    TRIES,
    WORST_BAR,
    Case,
    Rig,
    Trial,
    attention_seconds,
    step_seconds,
)

CHOICE_BAR = 0.10
SLOW_STEPS = 10

# Fixed before any was measured. Add cases if need be, but never drop or change one that misses.
CASES = [
    Case("200mbit", "shallow", 8, 2, 1024),
    Case("400mbit", "shallow", 2, 2, 2048),
    Case("400mbit", "small", 16, 4, 128),
    Case("1gbit", "wide", 8, 4, 512),
    # Few experts' weights and many tokens, which favours plain data parallelism.
    Case("200mbit", "shallow", 4, 2, 32, "--batch 48"),
    Case("400mbit", "shallow", 4, 4, 64, "--batch 48 --micro-batch 8"),
    # The overlap cost and the cost of rounding were drawn from those above. These test them independently.
    Case("300mbit", "small", 8, 2, 192),
    Case("600mbit", "wide", 4, 2, 128, "--batch 12"),
]


class Setting(NamedTuple):
    expert_ranks: int
    wire: str = "native"
    overlap: int = 1
    gradient_wire: str = "native"
    micro_batch: int = 0  # as the case has it

    @property
    def flags(self) -> str:
        given = (name for name in self._fields if getattr(self, name) != self._field_defaults.get(name))
        return " ".join(f"--{name.replace('_', '-')} {getattr(self, name)}" for name in given)

    @property
    def rounds(self) -> bool:
        return (self.wire, self.gradient_wire) != ("native", "native")


SPREAD = [
    Setting(2),
    Setting(2, overlap=2),
    Setting(2, overlap=4),
    Setting(2, "bf16", 2, "bf16"),
    Setting(2, "fp8", 1, "bf16"),
    Setting(2, "fp8", 4, "bf16"),
    Setting(1),
    Setting(1, gradient_wire="bf16"),
]


@dataclass(frozen=True)
class Outcome:
    measured: dict[Setting, float]
    predicted: dict[Setting, float]
    best: Setting
    same_loss: Setting

    def error(self, setting: Setting) -> float:
        return self.predicted[setting] / self.measured[setting] - 1

    def fastest(self, may_round: bool) -> Setting:
        allowed = (setting for setting in self.measured if may_round or not setting.rounds)
        return min(allowed, key=self.measured.__getitem__)

    def shortfall(self, may_round: bool) -> float:
        choice = self.best if may_round else self.same_loss
        return self.measured[choice] / self.measured[self.fastest(may_round)] - 1


def slow_trial(name: str, case: Case, setting: Setting) -> Trial:
    tried = replace(case, more=f"{case.more} {setting.flags} --steps {SLOW_STEPS}")
    return Trial("_".join(map(str, (name, *setting))), case.rate, tried)


def check(rig: Rig, name: str, case: Case) -> Outcome:
    profile = rig.profile(case.rate)
    trials = [Trial(f"{name}-fast", None, case), *(slow_trial(name, case, setting) for setting in SPREAD)]
    fast, *slow = rig.fastest(trials)
    question = ("predict", fast, "--link", profile, *ONE_STAGE, "--json")
    with h5py.File(fast / "trace.h5") as trace:
        usual = int(trace.attrs["micro_batch"])
    (advice,) = json.loads(rig.run(None, *question))["advice"]
    (as_traced,) = json.loads(rig.run(None, *question, "--micro-batch", usual))["advice"]

    def setting_of(choice: dict[str, Any]) -> Setting:
        setting = Setting(*(choice[field] for field in Setting._fields))
        return setting._replace(micro_batch=0) if setting.micro_batch == usual else setting

    ranking = advice["ranking"] + as_traced["ranking"]
    predicted = {setting_of(choice): choice["step_seconds"] for choice in ranking}
    choices = setting_of(advice["best"]), setting_of(advice["same_loss"])
    further = [setting for setting in dict.fromkeys(choices) if setting not in SPREAD]
    calm = min(map(attention_seconds, [fast, *slow]))
    slow += rig.fastest([slow_trial(name, case, setting) for setting in further], calm)
    measured = dict(zip([*SPREAD, *further], map(step_seconds, slow), strict=True))
    return Outcome(measured, predicted, *choices)


def print_choices(cases: dict[int, Case], outcomes: dict[int, Outcome]) -> None:
    choices = ("first choice", "best measured", "longer by", "same loss", "longer by")
    print_heading("case", "link", "model", "experts", "k", *choices)
    for index, outcome in outcomes.items():
        case = cases[index]
        print_row(
            index,
            case.rate,
            f"{case.model} `{case.more}`" if case.more else case.model,
            f"{case.experts} x {case.expert_width}",
            case.top_k,
            f"`{outcome.best.flags}`",
            f"`{outcome.fastest(True).flags}`",
            f"{outcome.shortfall(True):.1%}",
            f"`{outcome.same_loss.flags}`",
            f"{outcome.shortfall(False):.1%}",
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built moerig")
    parser.add_argument("text", type=Path, help="a text file to train on")
    parser.add_argument("folder", type=Path, help="for the runs; those already in it are kept")
    parser.add_argument("--case", type=int, choices=range(1, len(CASES) + 1), help="only this one")
    parser.add_argument("--tries", type=int, default=TRIES, metavar="N", help="of a disturbed run, at most")
    arguments = parser.parse_args()
    paths = (arguments.program.resolve(), arguments.text.resolve(), arguments.folder.resolve())
    rig = Rig(*paths, profiled_bytes="2M", repeats=REPEATS, tries=arguments.tries)
    rig.folder.mkdir(parents=True, exist_ok=True)
    cases = {index: case for index, case in enumerate(CASES, 1) if arguments.case in (None, index)}

    print_heading("case", "setting", "step, ms", "predicted, ms", "error")
    outcomes = {}
    for index, case in cases.items():
        outcome = outcomes[index] = check(rig, f"advice-{index}", case)
        for setting, seconds in outcome.measured.items():
            times = (f"{value * 1e3:.0f}" for value in (seconds, outcome.predicted[setting]))
            print_row(index, f"`{setting.flags}`", *times, f"{outcome.error(setting):+.1%}")
    print()
    print_choices(cases, outcomes)

    errors = [abs(outcome.error(setting)) for outcome in outcomes.values() for setting in outcome.measured]
    worst, worst_same = (max(one.shortfall(rounds) for one in outcomes.values()) for rounds in (True, False))
    plain = sum(outcome.fastest(True).expert_ranks == 1 for outcome in outcomes.values())
    print(
        f"\nOver {len(errors)} settings, the error is {statistics.median(errors):.1%} at the median and "
        f"{max(errors):.1%} at worst. The first choice takes at most {worst:.1%} longer than the best "
        f"measured, and the choice with the same loss {worst_same:.1%}. Plain data parallelism wins {plain} "
        f"of {len(outcomes)} cases."
    )
    is_accurate = statistics.median(errors) <= MEDIAN_BAR and max(errors) <= WORST_BAR
    return 0 if is_accurate and max(worst, worst_same) <= CHOICE_BAR else 1


if __name__ == "__main__":
    sys.exit(main())
