"""Reads the file of `train --timeline`."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest

Span = dict[str, Any]


def read_spans(path: Path) -> list[Span]:
    """Each span with its arguments, its rank and its track. Those of a track must not overlap."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    spans = [
        {
            **e,
            **e["args"],
            "rank": int(names[e["pid"], None].removeprefix("rank ").partition(",")[0]),
            "track": names[e["pid"], e["tid"]],
            "end": e["ts"] + e["dur"],
        }
        for e in events
        if e["ph"] == "X"
    ]
    for track in {span["tid"] for span in spans}:
        assert all(0 <= a["ts"] <= a["end"] <= b["ts"] for a, b in pairwise(select(spans, tid=track)))
    return spans


def select(spans: list[Span], **wanted: object) -> list[Span]:
    return [span for span in spans if all(span.get(key) == value for key, value in wanted.items())]


def assert_lasts(spans: list[Span], seconds: float) -> None:
    """Each end of a span is rounded to an eighth of a microsecond, and a GPU's clock is coarser."""
    assert spans
    assert sum(span["dur"] for span in spans) == pytest.approx(seconds * 1e6, abs=len(spans) * 0.5, rel=1e-3)
