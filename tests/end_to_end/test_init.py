"""train --init, and the options of a model's shape that come with it."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.end_to_end.command import SMALL_MODEL, Moerig
from tests.end_to_end.training_runs import prose

TRAIN = "train --data ids.bin --val-data ids.bin --batch 4 --warmup 0 --schedule constant"


def tensors_of(run: Path, group: str = "weights") -> dict[str, bytes]:
    with h5py.File(run / "checkpoint.h5") as checkpoint:
        return {name: tensor[()].tobytes() for name, tensor in checkpoint[group].items()}


@pytest.mark.gpu
def test_a_run_and_its_folder_give_the_same_start_with_a_fresh_optimiser(
    moerig: Moerig, token_run: Path, model: Path
) -> None:
    for out, origin in {"of_run": token_run, "of_folder": model}.items():
        assert moerig.json(f"{TRAIN} --ranks 3 --steps 2 --lr 0 --out {out} --init", origin)["steps"] == 2
        assert tensors_of(moerig.folder / out) == tensors_of(token_run)
    moments = [tensors_of(moerig.folder / out, "first_moments") for out in ("of_run", "of_folder")]
    assert moments[0] == moments[1]


def test_options_that_contradict_the_model_are_refused(moerig: Moerig, token_run: Path, model: Path) -> None:
    start = f"{TRAIN} --ranks 1 --steps 1 --out run"
    for option in (
        "--layers 3",
        "--experts 8",
        "--top-k 1",
        "--qk-norm head",
        "--rotary-base 1e6",
        "--vocab 512",
        "--router sigmoid",
        "--shared-experts 1",
    ):
        for origin in (token_run, model):
            assert f"{option.split()[0][2:]} is " in moerig.refusal(f"{start} {option} --init", origin)
    assert "preset tiny: " in moerig.refusal(f"{start} --preset tiny --init model")
    moerig.output(
        f"{start} --init model --layers 2 --experts auto --head-size 32 --norm-epsilon 1e-5 --context 8"
    )
    assert moerig.json("eval run --ranks 1 --data ids.bin")["context"] == 8
    for own in ("run", "run/checkpoint.h5"):
        assert "holds the model to start from" in moerig.refusal(f"{start} --force --init {own}")
    (moerig.folder / "book.txt").write_text(prose(2000))
    assert "is text" in moerig.refusal("train --ranks 1 --data book.txt --out other --init model")


def test_resuming_needs_the_first_model_only_until_there_is_a_checkpoint(
    moerig: Moerig, token_run: Path, model: Path
) -> None:
    moerig.output(f"{TRAIN} --ranks 1 --init model --steps 4 --out whole")
    moerig.output(f"{TRAIN} --ranks 1 --init model --steps 2 --out broken --no-checkpoint")
    moerig.output("train --out broken --resume")
    assert "did not start from" in moerig.refusal("train --out broken --resume --init", token_run)
    moerig.output("train --out broken --resume --steps 3 --init model")
    shutil.rmtree(model)
    moerig.output("train --out broken --resume --steps 4")
    assert tensors_of(moerig.folder / "broken") == tensors_of(moerig.folder / "whole")


@pytest.mark.gpu
def test_a_runs_router_and_its_bias_carry_over(moerig: Moerig, model: Path) -> None:
    routing = "--router sigmoid --bias-rate 0.01 --shared-experts 1"
    moerig.output(f"{TRAIN} {SMALL_MODEL} {routing} --ranks 1 --steps 20 --out first")
    assert "bias-rate is 0," in moerig.refusal(f"{TRAIN} --init first --bias-rate 0 --out second")
    moerig.output(f"{TRAIN} --ranks 1 --init first --steps 1 --lr 0 --out second")
    first, second = (tensors_of(moerig.folder / run) for run in ("first", "second"))
    biases = [np.frombuffer(tensors.pop("router_bias"), np.float32) for tensors in (first, second)]
    assert first == second
    assert np.abs(biases[1] - biases[0]).max() < 0.011 < np.abs(biases[0]).max()


@pytest.mark.gpu
def test_upcycling_starts_at_the_dense_loss_and_the_experts_then_part(moerig: Moerig, model: Path) -> None:
    moerig.output(f"{TRAIN} {SMALL_MODEL} --experts 1 --ranks 1 --steps 10 --out dense")
    moerig.output("export dense --out model --force")
    dense = moerig.json("eval model --ranks 1 --data ids.bin")["loss"]
    start = moerig.json(f"{TRAIN} --ranks 3 --init model --experts 5 --steps 1 --lr 0 --out run")
    assert start["val_loss"] == pytest.approx(dense, rel=1e-5 if moerig.device == "cpu" else 2e-2)
    assert moerig.json("train --out run --resume --steps 10 --lr 1e-3")["val_loss"] < dense
    with h5py.File(moerig.folder / "run/checkpoint.h5") as checkpoint:
        assert len({expert.tobytes() for expert in checkpoint["weights/layers.0.up"]}) == 5


@pytest.mark.gpu
def test_a_model_of_every_new_shape_resumes_to_the_same_bits(moerig: Moerig, model: Path) -> None:
    shape = "--head-size 64 --qk-norm head --tied-embeddings --rotary-base 500"
    shape += " --norm-epsilon 1e-3 --renormalise off"
    for out, steps in {"whole": 4, "broken": 2}.items():
        moerig.output(f"{TRAIN} {SMALL_MODEL} {shape} --ranks 1 --steps {steps} --out {out}")
    assert "qk-norm is none" in moerig.refusal("train --out broken --resume --qk-norm none")
    moerig.output("train --out broken --resume --steps 4")
    assert tensors_of(moerig.folder / "broken") == tensors_of(moerig.folder / "whole")
    assert "layers.0.key_norm" in tensors_of(moerig.folder / "whole")


def test_a_checkpoint_from_before_query_and_key_norms_still_opens(
    moerig: Moerig, token_run: Path, model: Path
) -> None:
    shutil.copytree(token_run, moerig.folder / "old")
    with h5py.File(moerig.folder / "old/checkpoint.h5", "r+") as checkpoint:
        del checkpoint["model"].attrs["qk_norm"]
    assert moerig.json("eval old --ranks 1 --data ids.bin") == moerig.json(
        "eval model --ranks 1 --data ids.bin"
    )
