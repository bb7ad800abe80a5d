"""Checks `moerig predict` against training in stages on slowed links.

predict sees the trace of one rank and a profile of the link. What a case leaves open, predict chooses, and
the run follows. Run it from the root, as `python -m tests.speed.validate_stages build`.
"""

import json
import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.speed.running import print_heading, print_row
from tests.speed.slow_ranks import Link, Machine, Steps, flags, run_parts

MEDIAN_BAR, WORST_BAR = 0.07, 0.15
STEPS = Steps(2, 5)
CHOSEN = ("in_flight", "slack", "stage_layers", "rank_order")

MODELS = {
    "deep": "--layers 12 --width 96 --heads 3 --context 128 "
    "--experts 8 --top-k 2 --expert-width 192 --batch 24",
    "wide": "--layers 4 --width 192 --heads 6 --context 64 "
    "--experts 4 --top-k 1 --expert-width 512 --batch 48",
    "tied": "--layers 8 --width 128 --heads 4 --context 64 "
    "--experts 4 --top-k 2 --expert-width 128 --batch 32 --vocab 4096 --tied-embeddings",
    "unseen": "--layers 3 --width 160 --heads 5 --context 96 "
    "--experts 6 --top-k 2 --expert-width 448 --batch 16",
}
TRIAL_SIZES = "--width 32 --heads 1 --context 16 --expert-width 32"
TRACED_MICRO_BATCH = 4


@dataclass(frozen=True)
class Case:
    model: str
    link: Link
    stages: int
    expert_ranks: int
    micro_batch: int
    more: str = ""

    @property
    def options(self) -> str:
        mesh = f"--stages {self.stages} --expert-ranks {self.expert_ranks}"
        return f"{mesh} --micro-batch {self.micro_batch} {self.more}"


FOUR_IN_PAIRS = Link(4, 150, ("0,2", "1,3"))
EIGHT_IN_PAIRS = Link(8, 300, ("0,5", "1,4", "2,7", "3,6"))

# Fixed before any was run. Add cases if need be, but never drop or change one that misses.
STAGED = [
    Case("deep", Link(2, 100), 2, 1, 2),
    Case("wide", Link(2, 100), 2, 1, 12),
    Case("tied", Link(2, 100), 2, 1, 4),
    Case("wide", Link(2, 30), 2, 1, 4),
    Case("deep", Link(2, 30), 2, 1, 6),
    Case("tied", Link(2, 500), 2, 1, 2),
    Case("deep", Link(3, 200), 3, 1, 1),
    Case("tied", Link(3, 200), 3, 1, 4),
    Case("deep", Link(4, 600), 4, 1, 2),
    Case("deep", Link(4, 600), 2, 2, 2),
    Case("wide", Link(4, 600), 2, 2, 4),
    Case("wide", Link(4, 600), 2, 1, 4),
    Case("deep", FOUR_IN_PAIRS, 2, 2, 2),
    Case("tied", FOUR_IN_PAIRS, 2, 1, 2),
    Case("deep", EIGHT_IN_PAIRS, 4, 2, 1),
    Case("tied", EIGHT_IN_PAIRS, 2, 2, 2),
    Case("deep", Link(4, 600), 2, 2, 2, "--in-flight 2"),
    Case("wide", Link(4, 600), 2, 2, 4, "--in-flight 3"),
    Case("unseen", Link(2, 50), 2, 1, 1),
    Case("unseen", Link(2, 300), 2, 1, 4),
    Case("deep", Link(2, 400), 2, 1, 3, "--slack 0"),
    Case("deep", Link(2, 60), 2, 1, 4, "--in-flight 2"),
    Case("wide", Link(2, 250), 2, 1, 6, "--slack 4"),
    Case("wide", Link(2, 50), 2, 1, 8, "--wire bf16"),
    Case("tied", Link(2, 60), 2, 1, 8),
    Case("tied", Link(2, 200), 2, 1, 4, "--wire fp8"),
]
LOOPBACK = [
    Case("unseen", Link(2, megabits, is_loopback=True), 1, expert_ranks, 8)
    for megabits in (200, 700)
    for expert_ranks in (2, 1)
]


def model_of(machine: Machine, name: str) -> str:
    return f"{MODELS[name]} {TRIAL_SIZES}" if machine.is_trial else MODELS[name]


def trace(machine: Machine, model: str) -> Path:
    return machine.train(
        Link(1), model_of(machine, model), f"--micro-batch {TRACED_MICRO_BATCH}", STEPS
    ).folder


def profile(machine: Machine, link: Link) -> Path:
    """Up to what a port carries in about 30 ms."""
    kilobytes = 16 if machine.is_trial else 1 << (4 * link.megabits).bit_length()
    return machine.launch(link, "profile", "--max-bytes", f"{kilobytes}K")[0]


def check(machine: Machine, cases: list[Case]) -> list[float]:
    """Prints a row for each case, and gives their errors."""
    models, links = list({case.model: 0 for case in cases}), list({case.link: 0 for case in cases})
    traces = dict(zip(models, machine.side_by_side(partial(trace, machine), models), strict=True))
    profiles = dict(zip(links, machine.side_by_side(partial(profile, machine), links), strict=True))

    def check_one(case: Case) -> tuple[float, tuple[object, ...]]:
        link = case.link
        asked = (traces[case.model], "--link", profiles[link], "--ranks", link.ranks, *case.options.split())
        (row,) = json.loads(machine.command(machine.build / "moerig", "predict", *asked, "--json"))[
            "predictions"
        ]
        run = machine.train(
            link, model_of(machine, case.model), f"{case.options} {flags(row, CHOSEN)}", STEPS
        )
        error = row["step_seconds"] / run.seconds - 1
        machine.write_row(case=case, predicted=row, seconds=run.seconds, error=error)
        predicted = "{:.0f} ({:.0f} to {:.0f})".format(
            *(1e3 * row[key] for key in ("step_seconds", "low", "high"))
        )
        rate = f"{link.megabits}, fast pairs" if link.fast_pairs else link.megabits
        layout = (
            link.ranks,
            case.stages,
            case.expert_ranks,
            case.micro_batch,
            row["in_flight"],
            row["slack"],
        )
        return error, (
            case.model,
            rate,
            *layout,
            f"{1e3 * run.seconds:.0f}",
            predicted,
            f"{error:+.1%}",
            run.note,
        )

    layout = ("ranks", "stages", "expert ranks", "micro-batch", "in flight", "slack")
    print_heading("model", "Mbit/s", *layout, "step, ms", "predicted, ms", "error", "")
    errors = []
    for error, cells in machine.side_by_side(check_one, cases):
        print_row(*cells)
        errors.append(abs(error))
    return errors


def validate(cases: list[Case], machine: Machine) -> bool:
    possible = [case for case in cases if machine.can_run(case.link.ranks)]
    if not possible or (cases is LOOPBACK and not machine.uses_tc):
        print("Left out: it needs more cores, or tc.")
        return True
    print(f"Links are slowed by {machine.slowing}.\n")
    errors = check(machine, possible)
    median, worst = statistics.median(errors), max(errors)
    print()
    return machine.judge(
        median <= MEDIAN_BAR and worst <= WORST_BAR,
        f"in the {len(possible)} of {len(cases)} cases that have cores enough, the error is {median:.1%} "
        f"at the median and {worst:.1%} at worst; the bars are {MEDIAN_BAR:.0%} and {WORST_BAR:.0%}",
    )


if __name__ == "__main__":
    run_parts(__doc__, {"stages": partial(validate, STAGED), "loopback": partial(validate, LOOPBACK)})
