"""What a run with stages records: in its trace, its timeline and its summary."""

import h5py
import numpy as np
import pytest

from tests.support.command import Moerig
from tests.support.reporting import Reporter
from tests.support.timelines import assert_lasts, read_spans, select
from tests.support.training_runs import PHASES, Runner

# Ranks 0 and 2 have layers 0 and 1, and send to ranks 1 and 3. Of 5 sequences, ranks 0 and 1 get 3.
LAYOUT = {"ranks": 4, "stages": 2, "rank_order": "0,2,1,3", "layers": 3, "stage_layers": "2,1"}
SCHEDULE = {"micro_batch": 1, "in_flight": 2, "slack": 1}
SEQUENCES = [3, 3, 2, 2]


def check_trace(runner: Runner, sequence_bytes: int) -> None:
    trace, attributes = runner.trace("run"), runner.attributes("run", "trace.h5")
    assert [list(attributes[name]) for name in ("rank_stages", "stage_layers", "rank_order")] == [
        [0, 1, 0, 1],
        [2, 1],
        [0, 2, 1, 3],
    ]
    assert {name: attributes[name] for name in SCHEDULE} == SCHEDULE
    sent = np.zeros((4, 4))
    for rank, sequences in enumerate(SEQUENCES):
        sent[rank, rank ^ 1] = sequences * sequence_bytes
    assert (trace["comm/stage_bytes"] == sent).all()
    assert not trace["comm/stage_seconds"][:, sent == 0].any()
    pairs = [np.argwhere(layer).tolist() for layer in trace["comm/bytes"][0, :, PHASES.index("plan")]]
    assert pairs == [[[0, 2], [2, 0]]] * 2 + [[[1, 3], [3, 1]]]
    assert (trace["load/tokens"].sum(axis=2) == 5 * 16 * 2).all()
    assert not trace["compute/seconds"][:, 3, [0, 2]].any()  # the head
    pieces = (
        trace["compute/seconds"].sum(axis=1) + trace["comm/exposed_seconds"] + trace["comm/bubble_seconds"]
    )
    assert pieces[:, 0] == pytest.approx(trace["train/seconds"])
    assert (trace["comm/stage_exposed_seconds"] <= trace["comm/exposed_seconds"]).all()


def check_timeline(runner: Runner, sequence_bytes: int) -> None:
    trace, spans = runner.trace("run"), select(read_spans(runner.folder / "run/timeline.json"), step=3)
    for rank, sequences in enumerate(SEQUENCES):
        mine, neighbour = select(spans, rank=rank), ("next", "previous")[rank % 2]
        sends, receives = (select(mine, track=f"{way} {neighbour} stage") for way in ("to", "from"))
        assert [(span["micro_batch"], span["bytes"]) for span in sends] == [
            (index, sequence_bytes) for index in range(sequences)
        ]
        assert [span["micro_batch"] for span in receives] == list(range(sequences))
        assert_lasts(receives, trace["comm/stage_seconds"][2, rank ^ 1, rank])
        stalls = select(mine, cat="exposed") + select(mine, cat="bubble")
        assert_lasts(stalls, trace["comm/exposed_seconds"][2, rank] + trace["comm/bubble_seconds"][2, rank])
        assert_lasts(select(mine, cat="exposed"), trace["comm/exposed_seconds"][2, rank])
    passes = [span["name"] for span in select(spans, rank=1, track="micro-batches")]
    assert list(dict.fromkeys(passes)) == [
        *(
            f"{name} {index}"
            for bundle in ([0, 1], [2])
            for name in ("forward", "backward")
            for index in bundle
        ),
        *(f"weight gradients {index}" for index in range(3)),
    ]


@pytest.mark.gpu_long
def test_stages_are_recorded_and_a_resume_on_another_layout_is_kept_apart(
    runner: Runner, moerig: Moerig, report: Reporter
) -> None:
    result = runner.train("run", steps=3, tied_embeddings=True, timeline=True, **LAYOUT, **SCHEDULE)
    sequence_bytes = 16 * 32 * (4 if runner.device == "cpu" else 2)
    check_trace(runner, sequence_bytes)
    check_timeline(runner, sequence_bytes)
    assert (result["stages"], result["stage_bytes"]) == (2, 2 * 5 * sequence_bytes)
    before = runner.trace("run")
    bubbles = before["comm/bubble_seconds"].reshape(-1, 2).mean(axis=0)
    assert [stage["bubble_seconds"] for stage in result["by_stage"]] == pytest.approx(bubbles)
    assert "--stages 1" in moerig.refusal("profile --replay run --out links")

    runner.train("run", resume=True, steps=5, ranks=3, stages=3, stage_layers="auto", rank_order="auto")
    after = runner.trace("run")
    for name in ("comm/stage_bytes", "comm/bubble_seconds"):
        assert (after[name][:3] == before[name]).all()
    with h5py.File(runner.folder / "run/trace.h5") as file:
        assert b"--stage-layers 2,1 --rank-order 0,2,1,3" in file["stretches"].attrs["machine_0"]
    report.figures("run")
    neighbours = [0, 1, 0, 1, 0, 1, 0, 1, 0]
    assert np.nan_to_num(report.numbers("traffic")[:, -1]) == pytest.approx(
        [5 * sequence_bytes / 1e6 * each for each in neighbours]
    )
