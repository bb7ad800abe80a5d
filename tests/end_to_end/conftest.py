"""The command, and two small trained models that tests only read."""

import shutil
from pathlib import Path

import numpy as np
import pytest

pytest.register_assert_rewrite("tests.end_to_end.command", "tests.end_to_end.training_runs")

from tests.end_to_end.command import SMALL_MODEL, Moerig  # noqa: E402
from tests.end_to_end.reporting import Reporter  # noqa: E402
from tests.end_to_end.stored_files import VERSION_1  # noqa: E402
from tests.end_to_end.training_runs import Runner, prose  # noqa: E402


@pytest.fixture
def moerig(build: Path, device: str, tmp_path: Path) -> Moerig:
    return Moerig(build / "moerig", device, tmp_path)


@pytest.fixture
def runner(build: Path, device: str, tmp_path: Path) -> Runner:
    return Runner(build, device, tmp_path)


@pytest.fixture
def report(build: Path, tmp_path: Path) -> Reporter:
    return Reporter(build / "moerig", tmp_path)


@pytest.fixture
def sweep_data(tmp_path: Path) -> None:
    """The data.txt that the sweeps of sweeping.py train on."""
    (tmp_path / "data.txt").write_text(prose(5000))


@pytest.fixture
def stored(build: Path, tmp_path: Path) -> Moerig:
    """The command on the CPU, in a folder that holds files of every format."""
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    return Moerig(build / "moerig", "cpu", tmp_path)


def train(moerig: Moerig, data: str) -> Path:
    moerig.output(f"train {SMALL_MODEL} --ranks 1 --steps 120 --lr 5e-3 --warmup 5 --out run --data", data)
    return moerig.folder / "run"


@pytest.fixture(scope="session")
def text_run(build: Path, device: str, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("text")
    (folder / "data.txt").write_text(prose(20_000))
    return train(Moerig(build / "moerig", device, folder), "data.txt")


@pytest.fixture(scope="session")
def token_run(build: Path, device: str, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """It has learnt to count from 300 to 339, and round again."""
    folder = tmp_path_factory.mktemp("tokens")
    (300 + np.arange(20_000) % 40).astype("<u2").tofile(folder / "data.bin")
    return train(Moerig(build / "moerig", device, folder), "data.bin")


@pytest.fixture
def model(moerig: Moerig, token_run: Path) -> Path:
    """That run as a Hugging Face folder, with ids.bin beside it."""
    (300 + np.arange(200) % 40).astype("<u2").tofile(moerig.folder / "ids.bin")
    moerig.output("export --out model", token_run)
    return moerig.folder / "model"
