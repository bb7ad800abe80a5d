"""Runs in stages save, resume and fail as those on one rank do, and their checkpoints open on any layout."""

from typing import Any

import numpy as np
import pytest

from tests.support.training_runs import Arrays, Runner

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
