"""A rank that dies, stops or hangs ends the run, by name; and --restarts goes on from the checkpoint."""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.end_to_end.faults import attempt, complaint
from tests.end_to_end.training_runs import (
    ENDLESS,
    PATIENCE_SECONDS,
    Runner,
    assert_same_bits,
    descendants,
    rank_process,
)

Mpirun = Callable[[int], list[str]]

# A rank that is lost here last began the plan, and the others get stuck in the dispatch.
PLACE = "step 4, dispatch of layer 1"
LAST_BEGUN = "step 4, plan of layer 1"


@pytest.fixture
def timeout(device: str) -> int:
    """It holds while ranks start too, which takes them longer on a GPU."""
    return 3 if device == "cpu" else 15


@pytest.mark.parametrize(
    ("fault", "rank", "number"),
    [pytest.param("kill", 2, signal.SIGKILL, marks=pytest.mark.gpu), ("crash", 0, signal.SIGSEGV)],
)
def test_a_dead_rank_is_named_without_waiting_for_the_timeout(
    runner: Runner, fault: str, rank: int, number: int
) -> None:
    done = attempt(runner, f"{fault} {rank} {PLACE}", ranks=3, timeout=10 * PATIENCE_SECONDS)
    assert complaint(done, 128 + number).startswith(
        f"{LAST_BEGUN}: rank {rank} was killed by signal {number} "
    )


@pytest.mark.gpu
def test_a_stopped_rank_is_named(runner: Runner, timeout: int) -> None:
    done = attempt(runner, f"stop 1 {PLACE}", ranks=3, timeout=timeout)
    message = complaint(done)  # on a busy machine, the other ranks may give up before the launcher does
    assert message.startswith(f"{LAST_BEGUN}: rank 1 was stopped") or (
        message.startswith(PLACE) and "waiting for rank 1;" in message
    )


@pytest.mark.gpu
def test_the_ranks_find_the_stopped_one_without_our_launcher(
    runner: Runner, mpirun: Mpirun, timeout: int
) -> None:
    done = attempt(runner, f"stop 2 {PLACE}", launcher=mpirun(3), ranks=None, timeout=timeout)
    assert complaint(done).startswith(f"{PLACE}: rank 0 timed out after {timeout} s of waiting for rank 2;")


def test_a_hung_rank_is_named_also_by_ranks_that_wait_for_others(
    runner: Runner, mpirun: Mpirun, timeout: int
) -> None:
    """Rank 0 is in the other group, and first misses rank 2, which waits for rank 3."""
    done = attempt(runner, f"hang 3 {PLACE}", launcher=mpirun(4), ranks=None, expert_ranks=2, timeout=timeout)
    message = complaint(done)
    assert message.startswith("step 4, ")
    assert f"rank 0 timed out after {timeout} s of waiting for rank 3;" in message


def test_a_hung_rank_is_named_once_through_the_launcher(runner: Runner, timeout: int) -> None:
    message = complaint(attempt(runner, f"hang 0 {PLACE}", ranks=3, timeout=timeout))
    assert message.startswith(PLACE)
    assert f"timed out after {timeout} s of waiting for rank 0;" in message


def test_a_run_whose_ranks_are_all_stopped_is_only_paused(runner: Runner, timeout: int) -> None:
    with runner.live("run", ranks=2, timeout=timeout, **ENDLESS) as process:
        ranks = [rank_process(process.pid, rank) for rank in range(2)]
        for number, seconds in ((signal.SIGSTOP, timeout + 0.5), (signal.SIGCONT, 0)):
            for rank in ranks:
                os.kill(rank, number)
            time.sleep(seconds)
        runner.wait_for_rows(process, "run", runner.rows("run") + 50)


@pytest.mark.parametrize(
    ("ranks", "fault", "resumed"),
    [
        (2, f"kill 0 {PLACE}", "Resuming after step 2"),
        (2, "flip 1 step 1, combine", "starts from step 0"),
        (1, "nan 0 step 5,", "Resuming after step 4"),
    ],
)
def test_a_restarted_run_ends_with_the_bits_of_an_unbroken_one(
    runner: Runner, ranks: int, fault: str, resumed: str
) -> None:
    options: dict[str, Any] = {"ranks": ranks, "checkpoint_every": 2, "dropout": 0.1}
    verify = True if "flip" in fault else None
    done = attempt(runner, fault, once=True, restarts=2, force=True, verify_exchange=verify, **options)
    complaint(done, 0)
    assert "Restart 1 of 2" in done.stderr
    assert resumed in done.stderr
    runner.train("whole", verify_exchange=verify, **options)
    assert_same_bits(runner.checkpoint("run"), runner.checkpoint("whole"))
    assert_same_bits(runner.trace("run"), runner.trace("whole"))


def test_restarts_run_out(runner: Runner) -> None:
    done = attempt(runner, f"kill 1 {PLACE}", ranks=2, restarts=1)
    assert (done.returncode, done.stderr.count("rank 1 was killed")) == (128 + signal.SIGKILL, 2), done.stderr
    assert "No restart is left" in done.stderr


def test_a_divergence_that_repeats_is_not_restarted_again(runner: Runner) -> None:
    done = runner.attempt("run", restarts=9, lr=1e30)
    assert (done.returncode, done.stderr.count("training diverged")) == (1, 2), done.stderr


def test_bad_input_is_not_restarted_and_no_other_run_is_resumed(runner: Runner, mpirun: Mpirun) -> None:
    runner.train("run")
    assert runner.refusal("run", restarts=2).count("already holds results") == 1
    assert "give only one" in runner.refusal("other", restarts=2, no_checkpoint=True)
    assert "mpirun or srun did" in complaint(attempt(runner, "", launcher=mpirun(1), restarts=1), 2)


def test_ctrl_c_is_not_restarted_even_if_a_rank_dies_of_it(runner: Runner) -> None:
    with runner.live("run", ranks=2, restarts=5, **ENDLESS) as process:
        family, rank = descendants(process.pid), rank_process(process.pid, 1)
        os.kill(rank, signal.SIGSTOP)
        process.send_signal(signal.SIGINT)
        os.kill(rank, signal.SIGKILL)
        errors = process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert process.returncode == 128 + signal.SIGKILL, errors
    assert "Restart" not in errors
    assert [pid for pid in family if Path(f"/proc/{pid}").exists()] == []  # not even a zombie
