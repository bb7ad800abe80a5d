"""The world, the exchange and the timeline on several ranks. The cases are in the *_cases.c files."""

import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from tests.support.faults import QUICK_MPIRUN, on_gpu, on_gpu_long

CASES = [
    *("collectives", "agreement"),
    *("uneven_messages", "empty_messages", "large_messages", "sums", "many_under_way", "counts"),
    *("reduce_scatter", "all_gather"),
]
CHANNEL_CASES = ["channels_run_side_by_side", "finishing_the_device_ends_all", "verified_messages"]
Mpirun = Callable[[int], list[str]]


@pytest.fixture
def driver(build: Path) -> str:
    return str(build / "tests/runtime/ranks_driver")


@pytest.fixture
def transport(request: pytest.FixtureRequest, device: str) -> str:
    """On the CPU, a stand-in takes NCCL's paths through the exchange."""
    name: str = request.param
    return "queued" if name == "nccl" and device == "cpu" else name


def run(command: list[str]) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(command, capture_output=True, text=True, timeout=150, env=os.environ | QUICK_MPIRUN)


def assert_all_cases_pass(command: list[str], tasks: Sequence[object], last_cases: list[str]) -> None:
    result = run([*command, *map(str, tasks)])
    expected = [f"{task}/{case}: ok" for task in tasks for case in CASES + last_cases]
    reported = [line for line in result.stdout.splitlines() if "NCCL version" not in line]
    assert (result.returncode, reported) == (0, expected), result.stdout + result.stderr


@pytest.mark.parametrize(
    ("transport", "ranks", "group_sizes"),
    [
        on_gpu_long("nccl", 1, [1]),
        on_gpu("nccl", 2, [2, 1]),
        on_gpu_long("nccl", 4, [2]),
        on_gpu_long("mpi", 3, [3]),
        ("staged", 3, [3]),
        pytest.param("nccl", 3, [3], marks=[pytest.mark.slow, pytest.mark.gpu_long]),
        pytest.param("staged", 6, [3], marks=pytest.mark.slow),
    ],
    indirect=["transport"],
)
def test_transfers_arrive_whole_and_are_counted(
    mpirun: Mpirun, driver: str, transport: str, ranks: int, group_sizes: list[int]
) -> None:
    command = [*(mpirun(ranks) if ranks > 1 else []), driver, transport]
    assert_all_cases_pass(command, group_sizes, ["bytes_are_counted"])


@pytest.mark.parametrize(
    ("on_gpus", "on_cpus", "ranks", "mesh"),
    [
        on_gpu("nccl", "staged", 3, "3x1"),
        on_gpu("nccl", "mpi", 4, "2x2"),
        pytest.param("nccl", "mpi", 6, "3x1", marks=[pytest.mark.slow, pytest.mark.gpu_long]),
        pytest.param("mpi", "staged", 4, "4x1", marks=[pytest.mark.slow, pytest.mark.gpu_long]),
    ],
)
def test_teams_and_channels_work_in_stages_whose_ranks_are_out_of_order(
    mpirun: Mpirun, driver: str, device: str, on_gpus: str, on_cpus: str, ranks: int, mesh: str
) -> None:
    command = [*mpirun(ranks), driver, on_cpus if device == "cpu" else on_gpus]
    assert_all_cases_pass(command, [mesh], CHANNEL_CASES)


@pytest.mark.gpu_long
def test_a_receive_outlasts_the_timeout_while_any_stage_is_at_work(
    mpirun: Mpirun, driver: str, device: str
) -> None:
    result = run([*mpirun(3), driver, "mpi" if device == "cpu" else "nccl", "stages-patient"])
    assert result.returncode == 0 and result.stdout.endswith(": ok\n"), result.stdout + result.stderr


@pytest.mark.parametrize(
    ("transport", "fault", "blamed"),
    [
        on_gpu("nccl", "stages-stuck", "rank 2 in stage 2;"),
        ("queued", "stages-stuck-device", "its own GPU"),
        ("staged", "stages-stuck-device", "its own GPU"),
    ],
    indirect=["transport"],
)
def test_the_first_stage_names_what_holds_up_its_receive(
    mpirun: Mpirun, driver: str, device: str, transport: str, fault: str, blamed: str
) -> None:
    result = run([*mpirun(3), driver, transport, fault])
    waited = f"timed out after {0.6 if device == 'cpu' else 4} s of waiting for {blamed}"
    assert f"step 7, gradients of layer 3: rank 0 in stage 0 {waited}" in result.stdout, result.stdout


@pytest.mark.parametrize(
    ("transport", "ranks"), [on_gpu_long("mpi", 2), ("staged", 3)], indirect=["transport"]
)
def test_mpi_runs_transfers_beside_compute(mpirun: Mpirun, driver: str, transport: str, ranks: int) -> None:
    result = run([*mpirun(ranks), driver, transport, "overlap"])
    verdicts = [line.split(": ", 1)[1] for line in result.stdout.splitlines()]
    assert (result.returncode, verdicts) == (0, ["ok"] * 2), result.stdout + result.stderr


@pytest.mark.parametrize("skew_hours", [0, 100])
def test_waiting_and_hidden_transfers_are_told_apart_on_a_common_clock(
    mpirun: Mpirun, driver: str, skew_hours: int
) -> None:
    skewed = (
        f'exec unshare --time --fork --monotonic $((OMPI_COMM_WORLD_RANK % 2 * {skew_hours * 3600})) "$@"'
    )
    shell = ["sh", "-c", skewed, "sh"] if skew_hours else []
    if run([*shell, "true"]).returncode != 0:
        pytest.skip("cannot give a process a clock of its own here")
    result = run([*mpirun(4), *shell, driver, "scripted", "times"])
    verdicts = [line.split(": ", 1)[1] for line in result.stdout.splitlines()]
    assert (result.returncode, verdicts) == (0, ["ok"] * 4), result.stdout + result.stderr


def test_a_message_may_exceed_two_gibibytes(mpirun: Mpirun, driver: str) -> None:
    result = run([*mpirun(2), driver, "mpi", "huge"])
    assert (result.returncode, result.stdout) == (0, "huge/huge_message: ok\n"), result.stderr


@pytest.mark.parametrize(
    ("transport", "fault"),
    [on_gpu("nccl", "stuck"), ("nccl", "stuck-ahead"), ("mpi", "stuck"), ("mpi", "stuck-behind")],
    indirect=["transport"],
)
def test_a_stuck_peer_gives_a_timeout_that_names_it_and_the_transfer(
    mpirun: Mpirun, driver: str, device: str, transport: str, fault: str
) -> None:
    """The host has gone on to step 8 by then."""
    result = run([*mpirun(2), driver, transport, fault])
    assert result.returncode == 1, result.stdout + result.stderr
    waited = f"timed out after {0.2 if device == 'cpu' else 2} s"
    expected = f"closed after: step 7, dispatch of layer 3: rank 0 {waited} of waiting for rank 1;"
    assert expected in result.stdout, result.stderr


def test_ranks_held_in_a_call_name_the_one_that_is_missing(mpirun: Mpirun, driver: str) -> None:
    result = run([*mpirun(3), driver, "mpi", "stuck-in-call"])
    assert "timed out after 1.5 s of waiting for rank 2;" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("stand_in", ["queued", "staged"])
def test_a_rank_whose_own_device_hangs_says_so(mpirun: Mpirun, driver: str, stand_in: str) -> None:
    result = run([*mpirun(2), driver, stand_in, "stuck-device"])
    assert "dispatch of layer 3: rank 0 timed out after 0.2 s of waiting for its own GPU" in result.stdout


def test_closing_after_an_error_does_not_wait_for_a_running_transfer(mpirun: Mpirun, driver: str) -> None:
    result = run([*mpirun(2), driver, "mpi", "abandoned"])
    assert "closed after: step 8, combine of layer 3: member 0 of a team of 2 has no peer 0" in result.stdout


def test_a_message_of_the_wrong_size_is_an_error(mpirun: Mpirun, driver: str) -> None:
    result = run([*mpirun(2), driver, "mpi", "mismatch"])
    assert "dispatch of layer 3: rank 1 sent a message of another size" in result.stdout


@pytest.mark.parametrize("mesh", ["2", "2x1"])
def test_a_link_that_loses_bytes_is_caught_on_opening(mpirun: Mpirun, driver: str, mesh: str) -> None:
    result = run([*mpirun(2), driver, "corrupt", mesh])
    assert result.returncode == 1
    assert "from rank 1 reached rank 0 with wrong bytes" in result.stdout
