"""Runs in stages save, resume and fail as those on one rank do, and their checkpoints open on any layout."""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
import pytest

from tests.support.command import Moerig
from tests.support.faults import attempt, complaint
from tests.support.training_runs import (
    ENDLESS,
    PATIENCE_SECONDS,
    Arrays,
    Runner,
    assert_same_bits,
    rank_process,
    started,
    wait_until,
)

SHARES = "weights/router_shares"
RUN: dict[str, Any] = {
    "layers": 4,
    "batch": 6,
    "bias_rate": 0.01,
    "balance_loss": 1,
    "balance_scope": "step",
    "schedule": "constant",
    "dropout": 0.1,
}
ALONE: dict[str, Any] = {"ranks": 1, "stages": 1, "rank_order": "auto", "micro_batch": 6}
THREE: dict[str, Any] = {"ranks": 3, "stages": 3, "rank_order": "auto", "micro_batch": 1}
PAIRS: dict[str, Any] = {"ranks": 4, "stages": 2, "rank_order": "0,3,2,1", "micro_batch": 1}


def assert_close(runner: Runner, found: Arrays, expected: Arrays) -> None:
    """On a GPU, a flipped choice of expert moves a tiny model's moments by as much as they are."""
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if runner.device == "cpu":
            assert np.linalg.norm(found[name] - values) <= 1e-3 * np.linalg.norm(values), name
        elif name.startswith("weights/") and name != "weights/router_bias":
            assert np.linalg.norm(found[name] - values) <= 0.2 * np.linalg.norm(values), name


@pytest.mark.parametrize(
    "tied", [pytest.param(True, marks=pytest.mark.gpu), pytest.param(None, marks=pytest.mark.slow)]
)
def test_a_run_that_moves_between_layouts_ends_as_on_one_rank(runner: Runner, tied: bool | None) -> None:
    runner.train("alone", **RUN, tied_embeddings=tied, steps=8)
    runner.train("run", **RUN, tied_embeddings=tied, steps=2)
    for steps, layout in ((4, THREE), (6, PAIRS), (8, ALONE)):
        runner.train("run", resume=True, steps=steps, **layout)
    expected = runner.checkpoint("alone")
    assert expected[SHARES].std(1).all() and expected["weights/router_bias"].any(1).all()
    assert_close(runner, runner.checkpoint("run"), expected)


@pytest.mark.slow
def test_balanced_by_step_no_loss_depends_on_the_layout_or_the_micro_batch(runner: Runner) -> None:
    def losses(out: str, **options: Any) -> Any:
        runner.train(out, **RUN | {"eval_every": 2, "lr": 0.01} | options)
        trace = runner.trace(out)
        return np.concatenate([trace["train/loss"], trace["train/balance_loss"].ravel(), trace["eval/loss"]])

    expected = losses("alone")
    for number, layout in enumerate(({"micro_batch": 1}, THREE, PAIRS | {"in_flight": 2})):
        assert losses(f"run{number}", **layout) == pytest.approx(expected, rel=1e-4)
        samples = [runner.trace(out)["routing/sample"] for out in ("alone", f"run{number}")]
        assert (samples[0] == samples[1]).mean() > 0.999
    whole, cut = (losses(f"by{size}", balance_scope="micro-batch", micro_batch=size) for size in (6, 1))
    assert cut != pytest.approx(whole, rel=1e-3)


@pytest.mark.slow
def test_a_resumed_run_may_change_its_scope_and_absent_shares_are_even(runner: Runner) -> None:
    runner.train("absent", **RUN, **THREE, steps=2)
    for copy in ("even", "kept"):
        shutil.copytree(runner.folder / "absent", runner.folder / copy)
    with h5py.File(runner.folder / "absent/checkpoint.h5", "r+") as file:
        del file[SHARES]
    with h5py.File(runner.folder / "even/checkpoint.h5", "r+") as file:
        file[SHARES][...] = 1 / 4
    for out in ("absent", "even", "kept"):
        runner.train(out, resume=True, steps=3)
    assert_same_bits(runner.checkpoint("absent"), runner.checkpoint("even"))
    router = "first_moments/layers.3.router"
    assert not np.array_equal(runner.checkpoint("kept")[router], runner.checkpoint("even")[router])

    runner.train("kept", resume=True, steps=4, balance_scope="micro-batch")
    assert SHARES not in runner.checkpoint("kept")
    runner.train("kept", resume=True, steps=5, balance_scope="step")
    assert runner.checkpoint("kept")[SHARES].sum(1) == pytest.approx(1)


@pytest.mark.slow
def test_a_start_from_a_run_or_its_folder_keeps_every_bit_and_takes_no_shares(
    runner: Runner, moerig: Moerig
) -> None:
    plain = RUN | {"bias_rate": None, "tied_embeddings": True}
    runner.train("origin", **plain)
    weights = runner.checkpoint("origin", "best.h5")
    assert SHARES not in weights
    moerig.output("export origin --out folder")
    origins = {
        "origin": THREE,
        "origin/best.h5": THREE,
        "folder": THREE,
        "./origin": PAIRS | {"expert_ranks": 1},
    }
    for number, (origin, layout) in enumerate(origins.items()):
        source = {"init": runner.folder / origin, "lr": 0, "steps": 1, "z_loss": 0}
        runner.train(f"run{number}", **plain | layout | source)
        assert_same_bits(runner.checkpoint(f"run{number}", "best.h5"), weights)
    assert_same_bits(runner.checkpoint("run0"), runner.checkpoint("run1"))
    fingerprints = [runner.attributes(out, "checkpoint.h5")["init_fingerprint"] for out in ("run0", "run1")]
    assert fingerprints[0] == fingerprints[1]


@pytest.mark.slow
def test_a_dense_model_is_upcycled_alike_in_stages(runner: Runner, moerig: Moerig) -> None:
    runner.train("dense", layers=4, experts=1)
    moerig.output("export dense --out folder")
    for out, layout in (("alone", ALONE), ("pairs", PAIRS)):
        runner.train(out, **layout, init=runner.folder / "folder", layers=4, lr=0, steps=1)
    assert_same_bits(runner.checkpoint("pairs", "best.h5"), runner.checkpoint("alone", "best.h5"))


@pytest.mark.slow
@pytest.mark.gpu_long
def test_a_killed_run_resumes_to_the_same_bits(runner: Runner) -> None:
    options = RUN | PAIRS | ENDLESS | {"in_flight": 2, "slack": 1, "tied_embeddings": True, "eval_every": 3}
    with runner.live("run", rows=6, **options, checkpoint_every=4) as process:
        wait_until(process, (runner.folder / "run/checkpoint.h5").exists)
        os.kill(rank_process(process.pid, 2), signal.SIGKILL)
        assert process.wait(PATIENCE_SECONDS) == 128 + signal.SIGKILL
    steps = int(runner.attributes("run", "checkpoint.h5")["step"]) + 9
    runner.train("run", resume=True, steps=steps)
    runner.train("whole", **options | {"steps": steps})
    for name in ("checkpoint.h5", "trace.h5"):
        assert_same_bits(runner.checkpoint("run", name), runner.checkpoint("whole", name))


@pytest.mark.parametrize(
    "fault",
    ["nan 1", *(pytest.param(fault, marks=pytest.mark.slow) for fault in ("nan 0", "infinite-loss 2"))],
)
def test_a_step_that_is_not_finite_on_one_stage_changes_none(runner: Runner, fault: str) -> None:
    options: dict[str, Any] = RUN | THREE | {"tied_embeddings": True, "checkpoint_every": 0}
    message = complaint(attempt(runner, f"{fault} step 4,", **options))
    assert "not finite at step 4; the checkpoint of step 3 was saved first" in message
    runner.train("whole", **options, steps=3)
    assert_same_bits(runner.checkpoint("run"), runner.checkpoint("whole"))


@pytest.mark.slow
@pytest.mark.parametrize("grown", ["data", "val_data"])
def test_a_run_saves_first_when_one_stage_cannot_read_its_data(
    runner: Runner, mpirun: Callable[[int], list[str]], grown: str
) -> None:
    """The last stage has its own copy of the files, as on another host. They are too large for memory."""
    files = {name: f"{name}.bin" for name in ("data", "val_data")}
    apart = runner.folder / "apart"
    apart.mkdir()
    for seed, name in enumerate(files.values()):
        np.random.default_rng(seed).integers(0, 100, 3_000_000, dtype="<u2").tofile(runner.folder / name)
        shutil.copy(runner.folder / name, apart)
    options = RUN | THREE | ENDLESS | {"eval_every": 5, "checkpoint_every": 0}
    command = runner.command("run", **options | files)
    last = [":", "-x", "OMP_NUM_THREADS=1", "-n", "1", "-wdir", str(apart), *command]
    with started([*mpirun(2), *command, *last], cwd=runner.folder, stderr=subprocess.PIPE) as process:
        runner.wait_for_rows(process, "run", 3)
        with (apart / files[grown]).open("ab") as file:
            file.write(bytes(2))
        message = process.communicate(timeout=PATIENCE_SECONDS)[1]
    step = int(runner.attributes("run", "checkpoint.h5")["step"])
    assert (process.returncode, message.count("changed size")) == (1, 1), message
    assert f"the checkpoint of step {step} was saved first" in message
    paths = {option: runner.folder / name for option, name in files.items()}
    runner.train("whole", **options | paths | {"steps": step})
    assert_same_bits(runner.checkpoint("run"), runner.checkpoint("whole"))


@pytest.mark.slow
def test_ends_that_disagree_on_a_tied_embedding_do_not_replace_the_checkpoint(runner: Runner) -> None:
    options: dict[str, Any] = RUN | THREE | {"tied_embeddings": True, "checkpoint_every": 2}
    message = complaint(attempt(runner, "flip 2 step 4, closing gather", **options))
    assert "embedding on rank 2 differs from that on rank 0" in message
    assert "the checkpoint of step 2 is untouched" in message
