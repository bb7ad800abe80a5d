"""What the report says of made-up runs with stages."""

import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pytest

from tests.support.reporting import Reporter, fixed, make_run

ORDER = [0, 2, 1]  # its own inverse


def make_stages(run: Path, layers: list[int], head_ms: float, exposed_ms: float, **attributes: Any) -> Path:
    """Three stages of one rank. A layer takes 10 ms, a step 50, and each link 2 MB in `exposed_ms`."""
    parts = np.zeros((5, 3))
    parts[2], parts[3, 2] = np.multiply(layers, 10), head_ms
    times = {"exposed": np.full(3, exposed_ms), "bubble": 50 - parts.sum(axis=0) - exposed_ms}
    data: dict[str, Any] = {
        "comm/expert_ranks": 1,
        "comm/bytes": 0,
        "compute/seconds": parts[:, ORDER] / 1000,
    }
    layout: dict[str, Any] = {"stages": 3, "expert_ranks": 1, "in_flight": 1, "slack": 0, "micro_batch": 2}
    lists: dict[str, Any] = {"stage_layers": np.array(layers), "rank_order": np.array(ORDER)}
    data["comm/exposed_seconds"] = times["exposed"] / 1000
    make_run(run, data, ranks=3, layers=6, **layout | lists | attributes)
    links = np.array([[0, 0, 1], [0, 0, 1], [1, 1, 0]])
    rows = {
        "bubble_seconds": times["bubble"][ORDER] / 1000,
        "stage_exposed_seconds": times["exposed"] / 1000,
        "stage_bytes": links * 2_000_000,
        "stage_seconds": links * exposed_ms / 1000,
    }
    with h5py.File(run / "trace.h5", "r+") as trace:
        for name, row in rows.items():
            trace[f"comm/{name}"] = np.broadcast_to(row, (200, *row.shape))
    return run


def test_an_uneven_split_is_named_with_a_better_one_and_no_rank_is_called_slow(report: Reporter) -> None:
    run = make_stages(report.folder / "run", [4, 1, 1], head_ms=6, exposed_ms=2)
    found = report.findings(run)
    assert "Communication takes 4%. The bubble" in found["time"] and "takes 52%" in found["time"]
    assert "Stage 0 has 1.82 times" in found["uneven_stages"]
    assert "--stage-layers 2,2,2 would give the slowest 35% less" in found["uneven_stages"]
    assert "5 micro-batches in 3 stages. Most of it is waiting for stage 0" in found["bubble"]
    assert not {"slow_rank", "communication"} & set(found)

    assert "stage-time" in report.figures(run)
    bars = {(row[0], row[1]): float(row[2]) for row in report.rows("stage-time")[1:]}
    assert [value for (piece, _), value in bars.items() if piece == "bubble"] == pytest.approx([8, 38, 32])


def test_a_bubble_and_slow_links_each_get_their_own_flags(report: Reporter) -> None:
    found = report.findings(make_stages(report.folder / "few", [2, 2, 2], head_ms=0, exposed_ms=0))
    assert (
        "takes 60%" in found["bubble"]
        and "--micro-batch" in found["bubble"]
        and "--slack 1" in found["bubble"]
    )
    assert not {"uneven_stages", "communication"} & set(found)

    found = report.findings(make_stages(report.folder / "slow", [2, 2, 2], head_ms=0, exposed_ms=25))
    assert "takes 50% of a step, and its largest part is between stages" in found["communication"]
    assert "--slack 2" in found["communication"] and "--expert-ranks" not in found["communication"]
    assert "bubble" not in found


def test_runs_are_told_apart_by_their_split(report: Reporter) -> None:
    runs = [make_stages(report.folder / name, [2, 2, 2], 0, 0) for name in ("auto", "given")]
    with h5py.File(runs[1] / "trace.h5", "r+") as trace:
        trace.attrs["config"] = fixed(trace.attrs["config"].decode() + "stage-layers = 2,2,2\n")
    report.answer(*runs, "--out", "both.html")
    page = (report.folder / "both.html").read_text()
    assert "stage-layers=auto" in page and "stage-layers=2,2,2" in page
    fills = re.findall(r'<pattern id="stage-time-hatch\d"[^>]*><rect [^>]*fill="(#\w+)"', page)
    assert len(set(fills)) == 7  # five parts, the transfers and the bubble


@pytest.mark.parametrize(
    "damage",
    [{"rank_order": np.array([0, 1, 1])}, {"stage_layers": np.array([2, 2, 3])}, {"in_flight": 0}],
)
def test_a_layout_that_cannot_be_is_refused(report: Reporter, damage: dict[str, Any]) -> None:
    assert "damaged" in report.refusal(
        make_stages(report.folder / "run", [2, 2, 2], 0, 0, **damage), "--json"
    )
