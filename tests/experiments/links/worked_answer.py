"""Prints the tables of the worked answer in docs/predict.md, from a run of the preset base on one GPU."""

import argparse
import json
import subprocess
from typing import Any

BATCHES = (24, 480)
Row = dict[str, Any]


def predict(program: str, run: str, ranks: int, *links: str) -> list[Row]:
    options = f"--card rtx3090 --ranks {ranks} --batch {','.join(map(str, BATCHES))} --json --link"
    done = subprocess.run(
        [program, "predict", run, *options.split(), *links], check=True, stdout=subprocess.PIPE
    )
    rows: list[Row] = json.loads(done.stdout)["predictions"]
    return rows


def print_table(heads: str, lines: list[list[object]]) -> None:
    print(f"\n| {heads} |\n{'|---' * (heads.count('|') + 1)}|")
    for cells in lines:
        print(f"| {' | '.join(map(str, cells))} |")


def print_rig(rows: list[Row]) -> None:
    """The best group size of each rig, beside the default, which is the largest."""
    lines = []
    for batch in BATCHES:
        for row in (row for row in rows if row["batch"] == batch and row["best"]):
            alike = [
                other for other in rows if all(other[key] == row[key] for key in ("batch", "link", "ranks"))
            ]
            default = max(alike, key=lambda other: other["expert_ranks"])
            lines.append(
                [
                    batch,
                    f"{row['ranks']} on `{row['link']}`",
                    row["expert_ranks"],
                    f"{row['step_seconds']:.2f} ({row['low']:.2f} to {row['high']:.2f})",
                    f"{row['comm_share']:.0%}",
                    f"{row['hours_per_billion_tokens']:.1f}",
                    f"{default['hours_per_billion_tokens']:.1f}",
                ]
            )
    print_table(
        "batch | cards | best `--expert-ranks` | predicted step, s | comm | hours/1B | with one group", lines
    )


def print_cost_of_x4(program: str, run: str) -> None:
    lines: list[list[object]] = []
    for wide, narrow in (("pcie4x16", "pcie4x4"), ("pcie3x16", "pcie3x4"), ("pcie4x16+p2p", "pcie4x4+p2p")):
        for places in (1, 2, 4):
            rows = predict(program, run, 4, wide, narrow, "--expert-ranks", str(places))
            costs = [
                "{:.0%} ({:.0%} to {:.0%})".format(
                    *(row[f"slowdown{end}"] - 1 for end in ("", "_low", "_high"))
                )
                for row in rows
                if row["link"] == narrow
            ]
            lines.append([f"`{narrow}` against `{wide}`", places, *costs])
    print_table(
        "4 cards | `--expert-ranks` | " + " | ".join(f"longer at batch {batch}" for batch in BATCHES), lines
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built moerig")
    parser.add_argument("run", help="the run's folder")
    arguments = parser.parse_args()
    program, run = arguments.program, arguments.run
    print_rig(predict(program, run, 3, "pcie3x1") + predict(program, run, 4, "pcie4x4", "pcie4x16"))
    print_rig(predict(program, run, 8, "pcie4x16", "pcie4x16+nvlink"))
    print_cost_of_x4(program, run)


if __name__ == "__main__":
    main()
