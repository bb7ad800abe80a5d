"""python -m moerig.tensorboard, read back by TensorBoard's own reader."""

import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import h5py
import numpy as np
import pytest

from tests.support.training_runs import ENDLESS, PATIENCE_SECONDS, arrays, started, wait_until

pytest.importorskip("xarray")
reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")

from moerig.tensorboard import Follower, follow, main  # noqa: E402


def scalars(folder):
    """Each tag's steps and values."""
    events = reader.EventAccumulator(str(folder), size_guidance={reader.TENSORS: 0}).Reload()
    return {
        tag: [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]
        for tag in events.Tags()[reader.TENSORS]
    }


def pairs(steps, values):
    return list(zip(steps.tolist(), values.astype(np.float32).tolist(), strict=True))


def test_a_finished_run_gives_its_curves_once_however_often_it_is_followed(stored):
    for _ in range(2):
        follow(stored.folder / "ornate", None)
    found, trace = scalars(stored.folder / "ornate/tensorboard"), arrays(stored.folder / "ornate/trace.h5")
    for name in ("train/loss", "train/learning_rate", "eval/loss"):
        assert found[name] == pairs(trace[name.split("/")[0] + "/step"], trace[name])
    routed = (trace["load/tokens"] + trace["load/dropped"])[:, 0]
    even = 4 * 8 * 2 / 4  # batch, context and k, over the experts
    assert found["load/imbalance"] == pairs(trace["load/step"], routed.max(1) / even - 1)
    assert found["load/dropped_share"] == pairs(trace["load/step"], trace["load/dropped"].sum((1, 2)) / 64)
    assert found["compute/experts_seconds"] == pairs(trace["load/step"], trace["compute/seconds"][:, 2, 0])


def test_each_card_s_health_is_a_curve_unless_its_driver_gave_none(stored):
    with h5py.File(stored.folder / "plain/trace.h5", "r+") as file:
        for dataset in file["health"].values():
            dataset.resize(2, axis=0)
        file["health/step"][:] = [7, 40]
        file["health/temperature"][:] = [[61, np.nan], [72, np.nan]]
    follow(stored.folder / "plain", None)
    found = scalars(stored.folder / "plain/tensorboard")
    assert found["temperature/rank_0"] == [(7, 61), (40, 72)]
    assert "temperature/rank_1" not in found


def test_dense_layers_are_left_out_of_the_means(runner):
    runner.train("run", dense_layers=1, trace_every=1)
    follow(runner.folder / "run/trace.h5", runner.folder / "logs")
    found, trace = scalars(runner.folder / "logs"), runner.trace("run")
    assert found["router/entropy"] == pairs(trace["router/step"], trace["router/entropy"][:, 1])
    assert found["load/imbalance"] == found["imbalance/layer_1"]
    assert "imbalance/layer_0" not in found


def test_it_waits_for_a_run_follows_it_and_ends_with_it(runner):
    logs = runner.folder / "run/tensorboard"
    command = [sys.executable, "-m", "moerig.tensorboard", "run"]
    with started(command, cwd=runner.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as follower:
        assert follower.stderr and follower.stderr.readline() == "Waiting for a trace in run\n"
        with runner.live("run", **ENDLESS | {"trace_every": 100, "batch": 64}) as process:
            wait_until(follower, lambda: logs.exists() and "train/loss" in scalars(logs))
            runner.wait_for_rows(process, "run", runner.rows("run") + 1)
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=PATIENCE_SECONDS)
        assert follower.communicate(timeout=PATIENCE_SECONDS) == (
            "tensorboard --logdir run/tensorboard\n",
            "",
        )
        assert follower.returncode == 0
    trace = runner.trace("run")
    assert scalars(logs)["train/loss"] == pairs(trace["train/step"], trace["train/loss"])


def test_a_resume_takes_back_the_steps_after_its_checkpoint(runner):
    runner.train("run", steps=8, keep_every=3)
    run = runner.folder / "run"
    follower = Follower(run / "trace.h5", run / "tensorboard")
    follower.copy_new_rows()
    (run / "checkpoint-00000003.h5").replace(run / "checkpoint.h5")
    runner.train("run", resume=True, steps=5, lr=0.1)
    follower.copy_new_rows()
    found = scalars(run / "tensorboard")
    assert found["train/loss"] == pairs(np.arange(1, 6), runner.trace("run")["train/loss"])


def test_no_event_of_a_replaced_run_is_left_but_other_programs_files_are(runner):
    logs = runner.folder / "logs"
    logs.mkdir()
    (logs / "events.out.tfevents.1.other").touch()
    for layers in 2, 1:
        runner.train("run", layers=layers, force=True)
        follow(runner.folder / "run", logs)
    events = b"".join(file.read_bytes() for file in logs.iterdir())
    assert b"imbalance/layer_0" in events and b"imbalance/layer_1" not in events
    assert (logs / "events.out.tfevents.1.other").exists()


def test_a_trace_is_followed_while_it_is_written_and_not_once_its_writer_is_killed(
    runner, capsys, monkeypatch
):
    alone = runner.folder / "alone"  # as the library's, in a folder that nothing locks
    alone.mkdir()
    monkeypatch.setattr("moerig.tensorboard.time", Mock(wraps=time, sleep=Mock(side_effect=InterruptedError)))
    with runner.live("run", **ENDLESS | {"batch": 64}):
        (alone / "trace.h5").hardlink_to(runner.folder / "run/trace.h5")
        with pytest.raises(InterruptedError):
            follow(alone, runner.folder / "early", start_seconds=0)
    follow(alone, None, start_seconds=0)
    assert "was killed" in capsys.readouterr().err
    assert len(scalars(alone / "tensorboard")["train/loss"]) == runner.rows("run")


def test_its_clock_counts_the_time_between_steps(runner):
    runner.train("run", steps=3)
    with h5py.File(runner.folder / "run/trace.h5", "r+") as file:
        file["train/seconds"][:], file["train/gap_seconds"][:] = [1, 2, 4], [np.nan, 8, 16]
    follow(runner.folder / "run", None)
    events = reader.EventAccumulator(str(runner.folder / "run/tensorboard")).Reload().Tensors("train/loss")
    assert np.diff([event.wall_time for event in events]) == pytest.approx([10, 20])


def test_each_group_s_trace_has_its_own_folder(stored):
    (stored.folder / "ornate/trace.h5").replace(stored.folder / "plain/trace.rank2.h5")
    for name in "trace.h5", "trace.rank2.h5":
        follow(stored.folder / "plain" / name, None)
    for name, logs in ("trace.h5", "tensorboard"), ("trace.rank2.h5", "tensorboard/trace.rank2"):
        trace = arrays(stored.folder / "plain" / name)
        found = scalars(stored.folder / "plain" / logs)
        assert found["train/loss"] == pairs(trace["train/step"], trace["train/loss"])


def test_each_run_of_a_sweep_has_its_own_folder(stored):
    follow(stored.folder / "grid", None)
    trace = arrays(stored.folder / "grid/top-k=1_seed=0/trace.h5")
    found = scalars(stored.folder / "grid/tensorboard/top-k=1_seed=0")
    assert found["eval/loss"] == pairs(trace["eval/step"], trace["eval/loss"])


def test_what_is_no_run_is_refused_and_gains_no_file(stored, capsys, monkeypatch):
    before = sorted(stored.folder.rglob("*"))
    with pytest.raises(FileNotFoundError, match="give the --out folder"):
        follow(stored.folder / "links", None, start_seconds=0)
    monkeypatch.setattr("sys.argv", ["", str(stored.folder / "routing.h5")])
    assert main() == 2
    printed = capsys.readouterr()
    assert "routing.h5 is not a trace" in printed.err and not printed.out
    assert sorted(stored.folder.rglob("*")) == before
