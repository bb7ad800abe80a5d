"""Whether one rank, among stood-in peers on a slow link, hides as much as the simulator says.

What is hidden is compute's time and the link's, less the step's. links/lone_rank.c has the cases.
Run it from the root, as `python -m tests.speed.time_lone_rank build`.
"""

import json
import math
from functools import partial

from tests.speed.running import print_heading, print_row
from tests.speed.slow_ranks import Machine, run_parts

BAR = 0.10
GPU_CASES = ("cuda-stage-x1", "cuda-stage", "cuda-pair-1", "cuda-pair-2")
CPU_CASES = ("cpu-stage", "cpu-pair-1", "cpu-pair-2")
TIMES = ("compute", "link", "free compute", "step", "simulated step", "hidden", "simulated hidden")


def measure_case(machine: Machine, case: str, held: str) -> float:
    """Prints its row, and gives the miss. Where little is hidden, that is taken on half of what could be."""
    try:
        row = json.loads(machine.command(machine.build / "tests/speed/links/lone_rank", case, held))
    except RuntimeError as failure:
        print(f"{case} failed: {failure}", flush=True)
        return math.inf
    compute, link = row["slowed_compute_seconds"], row["bytes"] / row["bytes_per_second"]
    hidden, simulated = (compute + link - row[step] for step in ("seconds", "simulated_seconds"))
    miss = (hidden - simulated) / max(simulated, min(compute, link) / 2)
    times = (
        compute,
        link,
        row["compute_seconds"],
        row["seconds"],
        row["simulated_seconds"],
        hidden,
        simulated,
    )
    rate = f"{row['bytes_per_second'] / 1e9:.3g}"
    print_row(case, rate, *(f"{1e3 * seconds:.1f}" for seconds in times), f"{miss:+.1%}")
    machine.write_row(case=case, held=held, miss=miss, **row)
    return abs(miss)


def measure(cases: tuple[str, ...], held: str, machine: Machine) -> bool:
    if cases == GPU_CASES and "usable GPUs: 0" in machine.command(machine.build / "moerig", "--version"):
        print("Left out: it needs a GPU.")
        return True
    print(f"A finish holds up the {held}. Times are in ms.\n")
    print_heading("case", "GB/s", *TIMES, "miss")
    worst = max(measure_case(machine, case, held) for case in cases)
    print()
    return machine.judge(worst <= BAR, f"what is hidden is within {worst:.1%}, and the bar is {BAR:.0%}")


if __name__ == "__main__":
    parts = {"gpu": (GPU_CASES, "stream"), "gpu-mpi": (GPU_CASES, "host"), "cpu": (CPU_CASES, "host")}
    run_parts(__doc__, {name: partial(measure, *part) for name, part in parts.items()})
