"""What all the Python tests share: where the programs are, which device they use, and how ranks start."""

import os
import signal
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.experiments.model.driver import Launcher

ROOT = Path(__file__).resolve().parent.parent


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: also worth running with MOERIG_TEST_DEVICE=cuda")
    # A shell's background job ignores SIGINT, and so would every program that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def build() -> Path:
    """The build folder, as an absolute path."""
    return ROOT / os.environ.get("MOERIG_BUILD", "build")


@pytest.fixture(scope="session")
def device() -> str:
    """The device under test: "cpu" or "cuda"."""
    name = os.environ.get("MOERIG_TEST_DEVICE", "cpu")
    if name not in ("cpu", "cuda"):
        raise pytest.UsageError(f"MOERIG_TEST_DEVICE is {name!r}, but must be cpu or cuda")
    return name


@pytest.fixture(scope="session")
def mpirun() -> Callable[[int], list[str]]:
    """mpirun(n) + [program, ...] runs n ranks of one thread each, even as root and on fewer cores."""

    def prefix(ranks: int) -> list[str]:
        return [
            "mpirun",
            "--allow-run-as-root",
            "--oversubscribe",
            *("--bind-to", "none"),
            *("--stdin", "none"),
            *("--mca", "pml", "ob1"),
            *("--mca", "btl", "^tcp,openib,ofi,uct,usnic"),
            *("--mca", "orte_allowed_exit_without_sync", "1"),  # on busy cores mpirun misses a finalize
            *("-x", "OMP_NUM_THREADS=1"),
            *("-n", str(ranks)),
        ]

    return prefix


@pytest.fixture(scope="session")
def launcher(
    build: Path, mpirun: Callable[[int], list[str]], tmp_path_factory: pytest.TempPathFactory
) -> Launcher:
    """Runs cases of the model through its driver."""
    return Launcher(build, mpirun, tmp_path_factory)
