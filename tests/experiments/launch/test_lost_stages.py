"""A stage that dies, hangs or gets wrong bytes ends the run, by name."""

import re
import signal
from typing import Any

import pytest

from tests.support.faults import attempt, complaint
from tests.support.training_runs import PATIENCE_SECONDS, Runner

WHERE = "step 3, activation"  # a stage's first transfer of activations or their gradients
STAGES: dict[str, Any] = {"ranks": 3, "stages": 3, "layers": 3, "micro_batch": 1}


def stages_with_a_quick_one(quick: int) -> list[object]:
    slow = [pytest.mark.slow, pytest.mark.gpu_long]
    return [pytest.param(stage, marks=pytest.mark.gpu if stage == quick else slow) for stage in range(3)]


@pytest.fixture
def wait(device: str) -> float:
    return 1.2 if device == "cpu" else 6


@pytest.mark.parametrize("stage", stages_with_a_quick_one(0))
def test_a_dead_stage_is_named(runner: Runner, stage: int) -> None:
    done = attempt(runner, f"kill {stage} {WHERE}", timeout=10 * PATIENCE_SECONDS, **STAGES)
    assert f": rank {stage} in stage {stage} was killed by signal 9 " in complaint(done, 128 + signal.SIGKILL)


@pytest.mark.parametrize("stage", stages_with_a_quick_one(1))
def test_a_hung_stage_is_named(runner: Runner, stage: int, wait: float) -> None:
    message = complaint(attempt(runner, f"hang {stage} {WHERE}", wait_seconds=wait, **STAGES))
    waited = f"timed out after {wait} s of waiting for rank {stage} in stage {stage};"
    assert re.match(rf"{WHERE}.*: rank (\d) in stage \1 {waited}", message), message


@pytest.mark.slow
@pytest.mark.gpu_long
@pytest.mark.parametrize("fault", ["hang-gpu", "hang-driver"])
@pytest.mark.parametrize("stage", range(3))
def test_a_stage_whose_gpu_hangs_is_named(runner: Runner, fault: str, stage: int, wait: float) -> None:
    message = complaint(attempt(runner, f"{fault} {stage} {WHERE}", wait_seconds=wait, **STAGES))
    name, waited = f"rank {stage} in stage {stage}", f"timed out after {wait} s of waiting for"
    assert f"{name} {waited} its own GPU" in message or f"{waited} {name};" in message, message


@pytest.mark.slow
def test_a_hung_rank_of_a_stage_is_named_alone(runner: Runner, wait: float) -> None:
    options: dict[str, Any] = STAGES | {"ranks": 4, "stages": 2, "expert_ranks": 2}
    message = complaint(attempt(runner, f"hang 3 {WHERE}", wait_seconds=wait, **options))
    assert "of waiting for rank 3 in stage 1;" in message, message


@pytest.mark.gpu_long
@pytest.mark.parametrize(
    ("what", "source"), [pytest.param("activations", 0, marks=pytest.mark.slow), ("activation gradients", 2)]
)
def test_a_bit_flipped_between_stages_names_its_link(runner: Runner, what: str, source: int) -> None:
    message = complaint(attempt(runner, f"flip 1 step 3, {what}", verify_exchange=True, **STAGES))
    assert re.match(
        rf"step 3, {what}.*the link from rank {source} .*to rank 1 .*delivered wrong bytes", message
    )
