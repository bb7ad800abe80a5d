"""What stages, --layout auto and --in-flight gain on links so slow that one stage is slower than one rank.

Run it from the root, as `python -m tests.speed.time_stages build`. A part that lacks cores is left out.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from tests.speed.running import print_heading, print_row
from tests.speed.slow_ranks import Link, Machine, Run, Steps, run_parts

MODEL = "--layers 24 --width 64 --heads 2 --context 128 --experts 8 --expert-width 256 --batch 48"
TRIAL_MODEL = "--layers 8 --width 32 --heads 1 --context 16 --experts 8 --expert-width 32 --batch 48"
SEARCH, FINAL, LINK_BOUND = Steps(1, 3), Steps(1, 5), Steps(1, 1)
FINAL_RUNS = 3
ONE_RANK_MICRO_BATCHES = (4, 8, 16, 48)
AUTO_BAR, EXPOSED_BAR = 0.05, 0.10
SHARE_TOLERANCE, RATE_TRIES = 0.05, 3


@dataclass(frozen=True)
class Line:
    ranks: int
    bar: float
    # What a port carries in the time of one rank's step. It is a little under the fewest bytes that any
    # layout of one stage sends through a port, which sets the rate whatever the cores' speed.
    megabytes: float
    layouts: tuple[str, ...]
    fast_pairs: tuple[str, ...] = ()
    top_k: int = 2

    @property
    def order(self) -> str:
        return f" --rank-order {','.join(self.fast_pairs)}" if self.fast_pairs else ""


def staged(stages: int, expert_ranks: int, *settings: tuple[int, int], in_flight: int = 1) -> tuple[str, ...]:
    mesh = f"--stages {stages} --expert-ranks {expert_ranks} --in-flight {in_flight}"
    return tuple(f"{mesh} --micro-batch {sequences} --slack {slack}" for sequences, slack in settings)


LONE_SETTINGS = ((1, 2), (2, 0), (2, 2), (2, 3), (4, 2), (4, 3))
LINES = {
    "two": Line(2, 1.65, 38, staged(2, 1, *LONE_SETTINGS)),
    "three": Line(3, 2.4, 50, staged(3, 1, *LONE_SETTINGS)),
    "eight": Line(
        8,
        6,
        29,
        staged(4, 2, (1, 0), (1, 2), (1, 3), (2, 3))
        + staged(4, 2, (1, 2), in_flight=2)
        + staged(4, 1, (1, 3))
        + staged(8, 1, (1, 2), (1, 3)),
        fast_pairs=("0,5", "1,4", "2,7", "3,6"),
    ),
}
# With twice the rows for each expert, micro-batches can be half the size, and so can the bubble.
LINES["eight-top-4"] = replace(
    LINES["eight"],
    top_k=4,
    layouts=staged(4, 2, (1, 2), (1, 3), (2, 3)) + staged(4, 2, (1, 2), in_flight=2),
)


def model_of(machine: Machine, top_k: int = 2) -> str:
    return f"{TRIAL_MODEL if machine.is_trial else MODEL} --top-k {top_k}"


def time_layouts(
    machine: Machine, line: Line, link: Link, layouts: Iterable[str], steps: Steps, one_rank: float
) -> Run:
    """Prints a row for each, and gives the fastest."""
    runs = []
    for run in machine.side_by_side(
        partial(machine.train, link, model_of(machine, line.top_k), steps=steps), layouts
    ):
        times = (
            f"{1e3 * seconds:.0f}" for seconds in (run.seconds, run.compute_seconds, run.exposed_seconds)
        )
        gain = f"{one_rank / run.seconds:.2f}" if one_rank else ""
        print_row(link.ranks, f"`{run.options}`", len(run.steps), *times, gain, run.note)
        runs.append(run)
    return min(runs, key=lambda run: run.seconds)


def print_headings() -> None:
    print_heading("ranks", "layout", "steps", "step, ms", "compute", "exposed", "over one rank", "")


ONE_RANK: dict[int, float] = {}


def one_rank_seconds(machine: Machine, line: Line) -> float:
    """The fastest of two runs at each micro-batch."""
    if line.top_k not in ONE_RANK:
        print_headings()
        layouts = [f"--micro-batch {sequences}" for sequences in 2 * ONE_RANK_MICRO_BATCHES]
        ONE_RANK[line.top_k] = time_layouts(machine, line, Link(1), layouts, SEARCH, 0).seconds
        print()
    return ONE_RANK[line.top_k]


def best_of_one_stage(machine: Machine, line: Line, link: Link, one_rank: float) -> Run:
    """Every size of group, with overlap; then the best of them without, and in smaller micro-batches."""
    whole = 48 // line.ranks

    def layout(expert_ranks: int, overlap: int, sequences: int) -> str:
        mesh = f"--stages 1 --in-flight 1 --expert-ranks {expert_ranks}"
        return f"{mesh} --overlap {overlap if expert_ranks > 1 else 1} --micro-batch {sequences}{line.order}"

    sizes = {layout(size, 4, whole): size for size in range(1, line.ranks + 1) if line.ranks % size == 0}
    best = time_layouts(machine, line, link, sizes, LINK_BOUND, one_rank)
    size = sizes[best.options]
    others = sorted({layout(size, 1, whole), layout(size, 4, whole // 2)} - {best.options})
    return min(
        best, time_layouts(machine, line, link, others, LINK_BOUND, one_rank), key=lambda run: run.seconds
    )


def measure_line(line: Line, machine: Machine) -> bool:
    if not machine.can_run(line.ranks):
        print(f"Left out: it needs {line.ranks} cores.")
        return True
    one_rank = one_rank_seconds(machine, line)
    link = Link(line.ranks, round(8 * line.megabytes / one_rank), line.fast_pairs)
    pairs = f", and the pairs {' '.join(line.fast_pairs)} are not slowed" if line.fast_pairs else ""
    print(f"Each port has {link.megabits} Mbit/s{pairs}; by {machine.slowing}.\n")
    print_headings()
    found = time_layouts(
        machine, line, link, [layout + line.order for layout in line.layouts], SEARCH, one_rank
    )
    # Timed anew and in turn. A virtual core's speed can drift within seconds, so the fastest runs count.
    finals = [
        [
            time_layouts(machine, line, link, [options], FINAL, one_rank)
            for options in (found.options, "--layout auto")
        ]
        for _ in range(FINAL_RUNS)
    ]
    best, auto = (min(runs, key=lambda run: run.seconds) for runs in zip(*finals, strict=True))
    unstaged = best_of_one_stage(machine, line, link, one_rank)
    print(f"\n--layout auto chose `{auto.layout}`.")
    speed, gain, lag = one_rank / unstaged.seconds, one_rank / best.seconds, auto.seconds / best.seconds - 1
    verdicts = [
        machine.judge(speed < 1, f"one stage has {speed:.2f} of one rank's speed, which must be under 1"),
        machine.judge(gain >= line.bar, f"stages have {gain:.2f} times it, and the bar is {line.bar}"),
        machine.judge(
            lag <= AUTO_BAR, f"auto's step is {lag:+.1%} on their best, and the bar is {AUTO_BAR:.0%}"
        ),
    ]
    return all(verdicts)


def measure_in_flight(machine: Machine) -> bool:
    """A run on a free link suggests a rate, which is corrected until a run with no interleaving shows the
    all-to-all to take half as long as compute."""

    def train(link: Link, in_flight: int) -> Run:
        options = f"--stages 1 --expert-ranks 2 --micro-batch 6 --in-flight {in_flight}"
        return machine.train(link, model_of(machine), options, Steps(1, 5))

    def show(link: Link, run: Run) -> float:
        exposed = run.exposed_seconds / run.seconds
        times = (
            f"{1e3 * seconds:.0f}" for seconds in (run.seconds, run.compute_seconds, run.exchange_seconds)
        )
        print_row(link.megabits or "free", f"`{run.options}`", *times, f"{exposed:.1%}", run.note)
        return exposed

    print(f"The link is slowed by {machine.slowing}.\n")
    print_heading("Mbit/s", "layout", "step, ms", "compute", "all-to-all", "exposed", "")
    free = train(Link(2), 1)
    show(Link(2), free)
    link_seconds = free.compute_seconds / 2
    for _ in range(RATE_TRIES):
        link = Link(2, round(8e-6 * free.exchange_bytes / link_seconds))
        plain = train(link, 1)
        show(link, plain)
        share = plain.exchange_seconds / plain.compute_seconds
        if abs(share - 0.5) <= SHARE_TOLERANCE:
            break
        link_seconds *= 0.5 / share
    exposed = min(show(link, run) for run in machine.side_by_side(partial(train, link), (2, 4)))
    print()
    verdicts = [
        machine.judge(
            abs(share - 0.5) <= SHARE_TOLERANCE,
            f"the all-to-all takes {share:.2f} of compute's time, and should take 0.5",
        ),
        machine.judge(exposed < EXPOSED_BAR, f"{exposed:.1%} is exposed, and the bar is {EXPOSED_BAR:.0%}"),
    ]
    return all(verdicts)


if __name__ == "__main__":
    lines = {name: partial(measure_line, line) for name, line in LINES.items()}
    run_parts(__doc__, {**lines, "in-flight": measure_in_flight})
