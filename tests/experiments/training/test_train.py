"""What `moerig train` computes and shows, and how it treats its folder."""

import json
import math
import os
import pty
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support.training_runs import (
    ENDLESS,
    FILES,
    PATIENCE_SECONDS,
    Runner,
    assert_same_bits,
    contents,
    rank_process,
)


@pytest.mark.gpu
def test_a_run_learns_and_its_json_agrees_with_its_trace(runner: Runner) -> None:
    result = runner.train("run", steps=60, lr=0.01, eval_every=25)
    trace = runner.trace("run")
    assert trace["train/loss"][0] == pytest.approx(math.log(256), abs=0.1)
    assert result["val_loss"] < 2.5
    assert list(trace["eval/step"]) == [25, 50, 60]
    assert (result["steps"], result["ranks"], result["device"]) == (60, 1, runner.device)
    assert result["loss"] == trace["train/loss"][-1]
    assert (result["val_loss"], result["best_val_loss"]) == (trace["eval/loss"][-1], trace["eval/loss"].min())
    load = trace["load/tokens"].sum(axis=0)
    assert result["max_vio"] == pytest.approx((load.max(axis=1) / load.mean(axis=1) - 1).mean())
    assert result["tokens_per_s"] == pytest.approx(60 * 5 * 16 / result["training_seconds"])
    assert result["peak_bytes"] > 16 * result["parameters"]
    assert result["comm_share"] == 0
    assert result["transport"] in ("mpi", "nccl")
    assert runner.files("run") == FILES


@pytest.mark.gpu
def test_the_same_command_gives_the_same_bits(runner: Runner, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    for out in ("first", "second"):
        runner.train(out, ranks=2, dropout=0.1, steps=4)
    assert_same_bits(runner.trace("first"), runner.trace("second"))
    assert_same_bits(runner.checkpoint("first"), runner.checkpoint("second"))


def test_another_seed_gives_another_run(runner: Runner) -> None:
    assert runner.train("first", seed=1)["loss"] != runner.train("second", seed=2)["loss"]


def test_the_curves_are_the_same_on_one_rank_and_three(runner: Runner) -> None:
    for ranks in (1, 3):
        runner.train(f"on-{ranks}", ranks=ranks, steps=12, dropout=0.1, eval_every=6)
    one, three = runner.trace("on-1"), runner.trace("on-3")
    tolerance = 1e-4 if runner.device == "cpu" else 2e-2
    for name in ("train/loss", "train/balance_loss", "train/z_loss", "train/grad_norm", "eval/loss"):
        np.testing.assert_allclose(three[name], one[name], rtol=tolerance, err_msg=name)
    assert (three["routing/sample"] == one["routing/sample"]).mean() > 1 - 5 * tolerance


def test_the_validation_loss_is_that_of_eval_over_the_same_tokens(runner: Runner) -> None:
    held_out = runner.folder / "held-out.txt"
    held_out.write_bytes(runner.data.read_bytes()[-100:])
    result = runner.train("run")
    command = [runner.program, "eval", str(runner.folder / "run"), "--data", str(held_out), "--json"]
    done = subprocess.run(
        [*command, "--ranks", "1", "--device", runner.device], capture_output=True, check=True
    )
    assert json.loads(done.stdout)["loss"] == pytest.approx(result["val_loss"], rel=1e-3)


def test_train_tokens_sets_the_length_and_the_schedule_follows_it(runner: Runner) -> None:
    runner.train("run", steps=None, train_tokens=6 * 5 * 16, lr=0.01, min_lr=0.002)
    swing = 0.004 * math.sqrt(0.5)
    expected = [0.005, 0.01, 0.006 + swing, 0.006, 0.006 - swing, 0.002]
    np.testing.assert_allclose(runner.trace("run")["train/learning_rate"], expected, rtol=1e-6)


def test_results_are_overwritten_only_with_force(runner: Runner) -> None:
    runner.train("run", keep_every=3)
    (runner.folder / "run" / "notes.txt").write_text("mine")
    message = runner.refusal("run", ranks=2)
    assert message.count("already holds results") == 1
    assert "--force" in message
    runner.train("run", force=True, steps=2)
    assert runner.files("run") == sorted([*FILES, "notes.txt"])
    assert list(runner.trace("run")["train/step"]) == [1, 2]


def test_a_run_removes_no_superseded_folder_but_its_own(runner: Runner) -> None:
    runner.train("first")
    before = contents(runner.folder / "first")
    shutil.copytree(runner.folder / "first", runner.folder / "new/superseded-1")
    runner.train("new")
    assert contents(runner.folder / "new/superseded-1") == before

    # As if a run had been killed between its last checkpoint and the removal. Resuming it changes nothing.
    assert runner.attempt("first", force=True, lr=1e30).returncode == 1
    shutil.copytree(runner.folder / "new/superseded-1", runner.folder / "first", dirs_exist_ok=True)
    assert runner.train("first", resume=True)["finished"]
    assert (runner.folder / "first/superseded-1/checkpoint.h5").exists()


def test_a_refused_run_makes_and_removes_nothing(runner: Runner) -> None:
    runner.train("old")
    too_large = {"width": 16384, "heads": 128, "expert_width": 65536, "layers": 512, "experts": 64}
    assert "memory" in runner.refusal("old", force=True, **too_large)
    assert "absent.txt" in runner.refusal("old", force=True, data=runner.folder / "absent.txt")
    assert "memory" in runner.refusal("new/run", **too_large)
    assert not (runner.folder / "new").exists()
    assert "Not a directory" in runner.refusal("data.txt")


def test_a_live_folder_is_refused_whatever_the_flags(runner: Runner) -> None:
    folder = runner.folder / "run"
    with runner.live("run", checkpoint_every=0, **ENDLESS) as process:
        process.send_signal(signal.SIGSTOP)  # it keeps its lock, and leaves the cores to others
        config, inode = (folder / "config.ini").read_bytes(), (folder / "trace.h5").stat().st_ino
        # A resume waits for the lock, for a part of its timeout.
        for flags in ({}, {"force": True}, {"resume": True, "timeout": 2}):
            done = runner.attempt("run", **flags)
            assert done.returncode == 2
            assert "live run" in done.stderr
        alone = runner.folder / "alone"  # as the library's trace, in a folder that nothing locks
        alone.mkdir()
        (alone / "trace.h5").hardlink_to(runner.folder / "run/trace.h5")
        assert "live run" in runner.attempt("alone", force=True).stderr
        process.send_signal(signal.SIGCONT)
        runner.wait_for_rows(process, "run", runner.rows("run") + 1)
        assert ((folder / "config.ini").read_bytes(), (folder / "trace.h5").stat().st_ino) == (config, inode)
        assert runner.trace("run", swmr=True)["train/step"][0] == 1


def test_no_checkpoint_leaves_a_whole_trace_and_nothing_else(runner: Runner) -> None:
    runner.train("run", no_checkpoint=True, checkpoint_every=2)
    assert not list((runner.folder / "run").glob("checkpoint*"))
    assert runner.trace("run")["train/step"].tolist() == [1, 2, 3, 4, 5, 6]
    assert "--resume" in runner.refusal("run", no_checkpoint=True, resume=True)
    assert "--keep-every" in runner.refusal("kept", no_checkpoint=True, keep_every=2)
    with runner.live("stopped", no_checkpoint=True, **ENDLESS) as process:
        process.terminate()
        assert "with no checkpoint" in process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert not list((runner.folder / "stopped").glob("checkpoint*"))


def test_the_saved_config_repeats_the_run(runner: Runner) -> None:
    runner.train("first", dropout=0.1, seed=5)
    config, out = runner.folder / "first" / "config.ini", runner.folder / "second"
    subprocess.run(
        [runner.program, "train", "--config", config, "--out", out], capture_output=True, check=True
    )
    first, second = contents(config.parent), contents(out)
    assert first and second
    assert first["checkpoint.h5"] == second["checkpoint.h5"]


def test_the_summary_shows_load_time_and_files_and_progress_is_plain_in_a_pipe(runner: Runner) -> None:
    done = runner.attempt("run", ranks=2)
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"^step 6/6  loss \d\.\d+  \S+ tok/s  imbalance \S+  comm \S+%  0s left$", done.stderr, re.M
    )
    assert "\033" not in done.stderr
    load = runner.trace("run")["load/tokens"].sum(axis=0)
    for layer, counts in enumerate(load):
        (row,) = re.findall(rf"^  layer {layer} .*$", done.stdout, re.M)
        shown = [float(share) for share in re.findall(r"(\S+)%", row)]
        np.testing.assert_allclose(shown, 100 * counts / counts.sum(), atol=0.051)
    for word in ("attention", "optimiser", "communication", "run/trace.h5", "run/checkpoint.h5"):
        assert word in done.stdout


@pytest.mark.parametrize("ranks", [1, 2])
def test_closed_standard_streams_harm_no_file(runner: Runner, ranks: int) -> None:
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *runner.command("run", ranks=ranks)]
    assert subprocess.run(command, timeout=PATIENCE_SECONDS).returncode == 0
    assert b"tok/s" not in (runner.folder / "run" / "trace.h5").read_bytes()
    assert list(runner.trace("run")["train/step"]) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("ranks", "chosen", "expected"),
    [
        (1, {}, "1000"),
        (2, {}, "1000"),
        (1, {"GOMP_SPINCOUNT": "7"}, "7"),
        (2, {"OMP_WAIT_POLICY": "passive"}, None),
    ],
)
def test_threads_spin_briefly_unless_the_user_chose(
    runner: Runner, monkeypatch: pytest.MonkeyPatch, ranks: int, chosen: dict[str, str], expected: str | None
) -> None:
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"OMP_NUM_THREADS": "2", **chosen}.items():
        monkeypatch.setenv(name, value)
    with runner.live("run", ranks=ranks, device="cpu", eval_every=3, **ENDLESS) as process:
        pid = process.pid if ranks == 1 else rank_process(process.pid, 0)
        at_load = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")  # all that OpenMP ever reads
    counts = [entry.decode().split("=")[1] for entry in at_load if entry.startswith(b"GOMP_SPINCOUNT=")]
    assert counts == ([expected] if expected else [])


def test_the_summary_of_128_experts_fits_80_columns(runner: Runner) -> None:
    done = runner.attempt("run", experts=128, expert_width=8)
    section = done.stdout.split("Expert load")[1].split("Time:")[0]
    assert max(map(len, section.splitlines())) <= 80
    marks = "".join(re.findall(r"^ +\d+: (.*)$", section, re.M)).replace(" ", "")
    load = runner.trace("run")["load/tokens"].sum(axis=0).ravel()
    assert [mark == "." for mark in marks] == list(load == 0)
    shown = [10 if mark == "+" else int(mark.replace(".", "0")) for mark in marks]
    np.testing.assert_allclose(shown, np.minimum(4 * load / load.mean(), 10), atol=0.501)


def test_progress_is_rewritten_in_place_on_a_terminal(runner: Runner) -> None:
    controller, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(
        runner.command("run", ranks=2), stdout=subprocess.DEVNULL, stderr=terminal
    ) as process:
        os.close(terminal)
        with suppress(OSError):  # how a terminal says that its last writer has left
            while piece := os.read(controller, 4096):
                shown += piece
    os.close(controller)
    assert process.returncode == 0, shown
    assert re.search(rb"\r\033\[Kstep 1/6 +loss [^\n]* left\r\033\[Kstep ", shown)
    assert shown.endswith(b"\n")
