"""The launcher makes several ranks behave like one ordinary process."""

import os
import pty
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.support.faults import QUICK_MPIRUN

Job = tuple["subprocess.Popen[bytes]", list[int]]


@pytest.fixture(autouse=True)
def quick_mpirun(monkeypatch: pytest.MonkeyPatch) -> None:
    for name, value in QUICK_MPIRUN.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def driver(build: Path) -> str:
    return str(build / "tests/experiments/launch/launch_driver")


@pytest.fixture
def start(driver: str) -> Iterator[Callable[[str], Job]]:
    """Starts two ranks that run until signalled, and gives the launcher and the ranks' process ids."""
    started: list[subprocess.Popen[bytes]] = []

    def start_job(action: str) -> Job:
        launcher = subprocess.Popen([driver, "2", action], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        started.append(launcher)
        assert launcher.stdout is not None
        lines = [launcher.stdout.readline() for _ in range(2)]
        assert all(lines), launcher.communicate(timeout=120)
        return launcher, [int(line.split()[0]) for line in lines]

    yield start_job
    for launcher in started:
        launcher.kill()
        launcher.wait()


def run(command: list[str], **environment: str) -> "subprocess.CompletedProcess[bytes]":
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    return subprocess.run(command, capture_output=True, timeout=120, env=inherited | environment)


def threads(result: "subprocess.CompletedProcess[bytes]") -> list[int]:
    assert result.returncode == 0, result.stderr
    return [int(line.split()[1]) for line in result.stdout.splitlines()]


def state(process: int) -> str:
    """The kernel's letter for a process's state; Z if it has ended."""
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def reach_state(processes: list[int], letters: str) -> bool:
    deadline = time.monotonic() + 120
    while not all(state(process) in letters for process in processes):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def test_arguments_reach_the_ranks_untouched(driver: str) -> None:
    words = [":", "", "-n", "--mca", "a b", '"quoted"', "$HOME;*", "line\nbreak", "é", *["x" * 100] * 2000]
    result = run([driver, "2", "echo", *words])
    assert result.stdout.decode().split("\0")[:-1] == words


@pytest.mark.parametrize(("action", "status"), [("exit", 1), ("exit", 2), ("abort", 2)])
def test_exit_status_comes_through_without_noise(driver: str, action: str, status: int) -> None:
    result = run([driver, "3", action, str(status)])
    assert (result.returncode, result.stdout, result.stderr) == (status, b"", b"")


def test_a_stopped_rank_is_named(driver: str) -> None:
    result = run([driver, "2", "raise", str(signal.SIGSTOP.value)])
    assert result.returncode == 1
    assert b"rank 1 was stopped, as by SIGSTOP, and timed out" in result.stderr


def test_a_run_whose_ranks_are_all_stopped_is_only_paused(start: Callable[[str], Job]) -> None:
    launcher, ranks = start("heed")
    for rank in ranks:
        os.kill(rank, signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(timeout=1.5)  # it gives up one stopped rank after 0.9 s
    for rank in ranks:
        os.kill(rank, signal.SIGCONT)
    launcher.terminate()
    assert launcher.communicate(timeout=120)[0] == f"stopped by {signal.SIGTERM.value}\n".encode()


@pytest.mark.parametrize("status", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rank_that_ends_without_a_word_is_reported(driver: str, status: int) -> None:
    result = run([driver, "2", "vanish", str(status)], **dict.fromkeys(QUICK_MPIRUN, "1"))
    assert result.returncode == 1
    assert b"rank 1 ended without a word" in result.stderr


def wrap_mpirun(folder: Path, script: str) -> str:
    """A PATH whose mpirun is `script`, in which $REAL is the real one."""
    (folder / "mpirun").write_text(f"#!/bin/sh\nREAL={shutil.which('mpirun')}\n{script}\n")
    (folder / "mpirun").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_a_failure_of_mpirun_after_the_ranks_started_is_shown(driver: str, tmp_path: Path) -> None:
    path = wrap_mpirun(tmp_path, '$REAL "$@"; echo lost a daemon; exit 1')
    result = run([driver, "2", "exit", "0"], PATH=path)
    assert result.returncode == 1
    assert b"lost a daemon" in result.stderr


def test_the_ranks_status_survives_an_mpirun_that_drops_it(driver: str, tmp_path: Path) -> None:
    result = run([driver, "2", "exit", "2"], PATH=wrap_mpirun(tmp_path, '$REAL "$@"; exit 0'))
    assert (result.returncode, result.stderr) == (2, b"")


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 2])
def test_an_mpirun_that_hangs_after_its_ranks_is_not_waited_for(
    driver: str, tmp_path: Path, status: int
) -> None:
    path = wrap_mpirun(tmp_path, '$REAL "$@"; exec sleep 600')
    result = run([driver, "2", "exit", str(status)], PATH=path)
    assert (result.returncode, result.stderr) == (status, b"")


@pytest.mark.slow
def test_an_mpirun_that_hangs_after_its_launcher_ends_all_the_same(driver: str, tmp_path: Path) -> None:
    """It holds the only writing end of a pipe."""
    os.mkfifo(tmp_path / "pipe")
    os.mkfifo(tmp_path / "input")
    path = wrap_mpirun(
        tmp_path,
        f"trap '' TERM; exec sh -c 'echo; kill -KILL $PPID; read _' <>{tmp_path}/input >{tmp_path}/pipe",
    )
    with (
        subprocess.Popen([driver, "2", "describe"], env=os.environ | {"PATH": path}),
        (tmp_path / "pipe").open("rb", buffering=0) as pipe,
    ):
        assert pipe.read(1) == b"\n"
        assert select.select([pipe], [], [], 60)[0] and pipe.read(1) == b""


def test_a_sanitizer_keeps_its_options_and_may_follow_the_preload(driver: str, tmp_path: Path) -> None:
    path = wrap_mpirun(tmp_path, "echo $ASAN_OPTIONS; exit 1")
    result = run([driver, "2", "describe"], PATH=path, ASAN_OPTIONS="detect_leaks=0")
    assert result.stderr.endswith(b" detect_leaks=0:verify_asan_link_order=0\n")


def test_a_missing_mpirun_is_named_with_the_fix(driver: str, tmp_path: Path) -> None:
    result = run([driver, "2", "describe"], PATH=str(tmp_path))
    assert result.returncode == 1
    assert b"install Open MPI" in result.stderr


def test_mpiruns_own_complaint_is_shown(driver: str, tmp_path: Path) -> None:
    result = run([driver, "2", "describe"], PATH=wrap_mpirun(tmp_path, "echo no slots today >&2; exit 1"))
    assert (result.returncode, result.stderr) == (1, b"driver: cannot start 2 ranks: no slots today\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_ranks_learn_which_signal_came_and_have_time_to_stop(
    start: Callable[[str], Job], number: signal.Signals
) -> None:
    launcher, _ = start("heed")
    launcher.send_signal(number)
    launcher.send_signal(number)
    output, errors = launcher.communicate(timeout=120)
    assert (launcher.returncode, errors) == (128 + number, b"\rworking")
    assert output == f"stopped by {number.value}\n".encode()


def test_a_signal_to_one_rank_stops_all(start: Callable[[str], Job]) -> None:
    launcher, ranks = start("heed")
    os.kill(ranks[1], signal.SIGTERM)
    assert launcher.wait(timeout=120) == 128 + signal.SIGTERM


def test_a_second_interrupt_ends_ranks_that_do_not_stop(start: Callable[[str], Job]) -> None:
    launcher, ranks = start("ignore")
    launcher.send_signal(signal.SIGINT)
    assert launcher.stdout is not None
    assert launcher.stdout.readline() == f"stopped by {signal.SIGINT.value}\n".encode()
    assert "Z" not in map(state, ranks)
    deadline = time.monotonic() + 120
    while (
        launcher.poll() is None and time.monotonic() < deadline
    ):  # one that follows at once counts as the first
        launcher.send_signal(signal.SIGINT)
        time.sleep(0.1)
    assert launcher.returncode == 128 + signal.SIGINT


def test_ranks_die_with_their_launcher(start: Callable[[str], Job]) -> None:
    launcher, ranks = start("heed")
    launcher.kill()
    output, _ = launcher.communicate(timeout=120)
    assert reach_state(ranks, "Z")
    assert output == b""


def test_ranks_are_suspended_and_resumed_with_their_launcher(start: Callable[[str], Job]) -> None:
    launcher, ranks = start("heed")
    launcher.send_signal(signal.SIGTSTP)
    assert reach_state([launcher.pid, *ranks], "T")
    launcher.send_signal(signal.SIGCONT)
    assert reach_state(ranks, "RS")


def test_ranks_see_the_terminal_and_a_progress_line_arrives_unfinished(driver: str) -> None:
    screen, terminal = pty.openpty()
    with subprocess.Popen([driver, "2", "heed"], stdout=subprocess.PIPE, stderr=terminal) as launcher:
        shown = os.read(screen, 100) if select.select([screen], [], [], 120)[0] else b""
        launcher.terminate()
        output, _ = launcher.communicate(timeout=120)
    os.close(screen)
    os.close(terminal)
    assert shown == b"\rworking"
    assert [line.split()[2] for line in output.splitlines()[:2]] == [b"1", b"1"]


def test_cores_are_shared_out(driver: str) -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    pinned = ["taskset", "-c", ",".join(map(str, cores)), driver]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    assert threads(run([*pinned, "1", "describe"])) == [2]
    assert threads(run([*pinned, "3", "describe"])) == [1, 1, 1]
    assert threads(run([*pinned, "2", "describe"], OMP_NUM_THREADS="3")) == [3, 3]


def test_the_users_own_mpirun_gives_the_world_and_cores_are_still_shared(
    driver: str, mpirun: Callable[[int], list[str]]
) -> None:
    core_list = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    rank = ["env", "-u", "OMP_NUM_THREADS", "taskset", "-c", core_list, driver, "5", "describe"]
    assert threads(run([*mpirun(2), *rank])) == [1, 1]


def test_srun_without_mpi_support_is_refused(driver: str) -> None:
    result = run([driver, "1", "describe"], SLURM_STEP_NUM_TASKS="4", OMPI_MCA_pml="ob1")
    assert result.returncode == 2
    assert b"srun --mpi=pmix" in result.stderr
