"""`train --timeline`, against the trace of the same run."""

import signal
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tests.support.timelines import assert_lasts, read_spans, select
from tests.support.training_runs import ENDLESS, PATIENCE_SECONDS, PHASES, Runner, assert_same_bits

PARTS = ["attention", "router", "experts", "head", "optimiser"]


def steps_of(path: Path) -> list[int]:
    return [span["step"] for span in select(read_spans(path), track="steps", rank=0)]


@pytest.mark.gpu_long
def test_the_spans_add_up_to_the_trace(runner: Runner) -> None:
    runner.train("run", ranks=4, expert_ranks=2, micro_batch=1, steps=9, timeline=True)
    spans, trace = read_spans(runner.folder / "run/timeline.json"), runner.trace("run")
    assert {(span["step"], span["rank"]) for span in spans} == {(s, r) for s in (6, 7, 8) for r in range(4)}
    for row, rank in np.ndindex(3, 4):
        at = 5 + row
        mine = select(spans, step=at + 1, rank=rank)
        for index, part in enumerate(PARTS):
            assert_lasts(select(mine, cat="compute", what=part), trace["compute/seconds"][at, index, rank])
        assert_lasts(select(mine, cat="exposed"), trace["comm/exposed_seconds"][at, rank])
        sums = select(mine, track="exchange stream", what="gradient sum")
        sums += select(mine, track="exchange stream", what="weight gather")
        assert_lasts(sums, trace["comm/allreduce_seconds"][at, rank])
        for layer, phase in np.ndindex(2, len(PHASES)):
            found = select(mine, cat="exchange", layer=layer, what=PHASES[phase].replace("_", " "))
            assert_lasts(found, trace["comm/seconds"][at, layer, phase, rank])
            assert sum(span["bytes"] for span in found) == trace["comm/bytes"][at, layer, phase, rank].sum()
            waited = sum(span["wait_seconds"] for span in found)
            assert waited == pytest.approx(trace["comm/wait_seconds"][at, layer, phase, rank])
        assert len(select(mine, track="host waits", what="plan")) == 2 * 2  # micro-batches and layers
    assert_lasts(select(spans, name="step 7", rank=0), trace["train/seconds"][6])


@pytest.mark.gpu_long
def test_compute_is_named_by_part_and_layer_in_order(runner: Runner) -> None:
    runner.train("run", steps=1, timeline=True)
    spans = select(read_spans(runner.folder / "run/timeline.json"), track="compute stream")
    forward = [f"{part} of layer {layer}" for layer in (0, 1) for part in ("attention", "router", "experts")]
    expected = [
        "attention",  # the step begins, and then the micro-batch
        "attention",
        *forward,
        "attention",
        "router",  # the entropy of all layers
        "head",
        "attention",
        *forward[:2:-1],
        "experts of layer 0",  # starts its exchange, which the weight gradients of layer 1 then hide
        "attention of layer 1",
        *forward[2::-1],
        "attention",
        "attention of layer 0",  # its weight gradients
        "optimiser",
    ]
    assert [span["name"] for span in spans] == expected


@pytest.mark.gpu_long
def test_it_changes_no_bit_and_needs_no_traced_step(runner: Runner) -> None:
    options = {"ranks": 2, "steps": 10, "trace_every": 5, "dropout": 0.1}
    runner.train("plain", **options)
    runner.train("timed", timeline=True, **options)
    assert_same_bits(runner.checkpoint("plain"), runner.checkpoint("timed"))
    assert_same_bits(runner.trace("plain"), runner.trace("timed"))
    assert steps_of(runner.folder / "timed/timeline.json") == [6, 7, 8]
    assert not (runner.folder / "plain/timeline.json").exists()


def test_a_resumed_run_adds_a_file_and_force_removes_them(runner: Runner) -> None:
    folder = runner.folder / "run"
    runner.train("run", steps=4, timeline=True)
    runner.train("run", resume=True, steps=6, timeline=True)
    done = runner.attempt("run", resume=True, steps=20, timeline=True)
    assert "run/timeline-3.json" in done.stderr
    assert "no timeline" in runner.attempt("run", resume=True, timeline=True).stderr
    runner.train("run", resume=True, steps=21)
    assert {path.name: steps_of(path) for path in folder.glob("timeline*")} == {
        "timeline.json": [2, 3, 4],
        "timeline-2.json": [5, 6],
        "timeline-3.json": [12, 13, 14],
    }
    runner.train("run", force=True)
    assert list(folder.glob("timeline*")) == []


def test_it_is_written_while_the_run_goes_on(runner: Runner) -> None:
    with runner.live("run", rows=10, eval_every=10, timeline=True, **ENDLESS) as process:
        assert steps_of(runner.folder / "run/timeline.json") == [6, 7, 8]
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_SECONDS) == 130


def test_ranks_with_clocks_of_their_own_line_up(runner: Runner, mpirun: Any) -> None:
    skewed = "unshare --time --fork --monotonic $((OMPI_COMM_WORLD_RANK * 5000))"
    if subprocess.run(["sh", "-c", f"{skewed} true"], capture_output=True).returncode != 0:
        pytest.skip("cannot give a process a clock of its own here")
    script = runner.folder / "skew"
    script.write_text(f'exec {skewed} "$@"')
    command = [*mpirun(2), "sh", str(script), *runner.command("run", ranks=None, timeline=True)]
    subprocess.run(command, check=True, capture_output=True, timeout=PATIENCE_SECONDS)
    first, second = select(read_spans(runner.folder / "run/timeline.json"), name="step 5")
    assert abs(first["end"] - second["end"]) < 2500e6  # half of what their clocks differ by, in microseconds
