"""Flipped bits and numbers that are not finite are caught, and reach no checkpoint."""

from typing import Any

import numpy as np
import pytest

from tests.support.faults import attempt, complaint, on_gpu_long
from tests.support.training_runs import Runner, assert_same_bits

NARROW = {"wire": "fp8", "overlap": 3, "gradient_wire": "bf16", "batch": 12}


@pytest.mark.parametrize(
    ("where", "options"),
    [
        on_gpu_long("combine of layer 1", {}),
        ("dispatch chunk 2 of layer 0", NARROW),
        ("gradient sum of layer 0", {}),
        ("statistics sum", {}),
        ("weight gather of layer 1", {}),
    ],
)
def test_a_flipped_bit_names_its_link(runner: Runner, where: str, options: dict[str, Any]) -> None:
    done = attempt(runner, f"flip 1 step 3, {where}", ranks=3, verify_exchange=True, **options)
    link, _ = complaint(done).split(" delivered wrong bytes")
    assert link.startswith(f"step 3, {where}")
    assert "the link from rank 2 " in link
    assert " to rank 1" in link
    assert link.count("(GPU ") == (2 if runner.device == "cuda" else 0)


@pytest.mark.parametrize("where", ["plan of layer 1", "checkpoint"])
def test_messages_between_the_hosts_are_checked_too(runner: Runner, where: str) -> None:
    done = attempt(runner, f"flip-host 1 step 6, {where}", ranks=2, verify_exchange=True)
    message = complaint(done)
    assert message.startswith(f"step 6, {where}")
    assert "the link from rank 1 " in message
    assert not (runner.folder / "run/checkpoint.h5").exists()


@pytest.mark.parametrize(
    "options",
    [
        # Over NCCL, only a sum of two is sure to have the same bits. The gradients take several rounds.
        pytest.param({"ranks": 2, "vocab": 40_000, "steps": 2}, marks=pytest.mark.gpu_long),
        {"ranks": 4, "transport": "mpi", "expert_ranks": 2, "bias_rate": 0.01, "steps": 2, **NARROW},
    ],
    ids=["two ranks", "groups on narrow wires"],
)
def test_verifying_a_sound_rig_changes_no_bit(runner: Runner, options: dict[str, Any]) -> None:
    runner.train("plain", **options)
    result = runner.train("verified", verify_exchange=True, **options)
    assert result["transport"] == options.get("transport", "nccl" if runner.device == "cuda" else "mpi")
    assert_same_bits(runner.checkpoint("verified"), runner.checkpoint("plain"))
    assert np.array_equal(runner.trace("verified")["comm/bytes"], runner.trace("plain")["comm/bytes"])


@pytest.mark.parametrize(
    ("layer", "rank", "others"), [(" (outside", 0, "ranks 1, 2"), (" of layer 1", 1, "ranks 0, 2")]
)
def test_weights_that_disagree_do_not_replace_the_checkpoint(
    runner: Runner, layer: str, rank: int, others: str
) -> None:
    done = attempt(runner, f"flip {rank} step 4, closing gather{layer}", ranks=3, checkpoint_every=2)
    message = complaint(done)
    assert f"on rank {rank} differs from that on {others};" in message
    assert "the checkpoint of step 2 is untouched" in message
    assert runner.attributes("run", "checkpoint.h5")["step"] == 2


@pytest.mark.parametrize(("fault", "what"), [("nan", "gradient"), ("infinite-loss", "loss")])
def test_one_ranks_number_that_is_not_finite_stops_all(runner: Runner, fault: str, what: str) -> None:
    done = attempt(runner, f"{fault} 1 step 4,", ranks=2, checkpoint_every=2)
    assert f"the {what} is not finite at step 4; the checkpoint of step 2 is untouched" in complaint(done)
    assert runner.attributes("run", "checkpoint.h5")["step"] == 2
    assert all(np.isfinite(values).all() for values in runner.checkpoint("run").values())


def test_an_update_that_overflows_reaches_no_checkpoint(runner: Runner) -> None:
    """Its loss and gradient are finite: only the next step's would show it."""
    done = runner.attempt("run", ranks=2, lr=9e37, warmup=0, checkpoint_every=1)
    assert complaint(done).startswith("no checkpoint of step 1: training diverged")
    assert not (runner.folder / "run/checkpoint.h5").exists()
