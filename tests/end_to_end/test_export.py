"""moerig export: its types, and the care it takes of a folder."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.end_to_end.command import SMALL_MODEL, Moerig
from tests.end_to_end.model_folders import edit_tensors, read_tensors, stored
from tests.end_to_end.training_runs import prose

HEAD = "lm_head.weight"


def contents(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_is_written_exactly_under_mixtrals_names(moerig: Moerig, text_run: Path) -> None:
    result = moerig.json("export --out a/model", text_run)
    tensors = read_tensors(moerig.folder / "a/model")
    with h5py.File(text_run / "checkpoint.h5") as checkpoint:
        weights = checkpoint["weights"]
        assert result["parameters"] == sum(tensor.size for tensor in weights.values())
        for name, expected in {
            "block_sparse_moe.experts.2.w3": weights["layers.1.up"][2, 32:],
            "self_attn.k_proj": weights["layers.1.qkv"][64:96],
        }.items():
            np.testing.assert_array_equal(tensors[f"model.layers.1.{name}.weight"].values(), expected)
    assert (result["architecture"], result["dtype"], result["tokenizer"]) == (
        "MixtralForCausalLM",
        "fp32",
        True,
    )


def test_narrow_types_round_to_nearest_and_widen_exactly(moerig: Moerig, text_run: Path) -> None:
    moerig.output("export --out model", text_run)
    halves = np.arange(0x7BFF, dtype="<u2").view("<f2").astype("<f4")
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.resize(np.concatenate([ties[::7], -halves[::5], ties[::9] * np.float32(1.0001)]), (256, 64))
    edit_tensors(moerig.folder / "model", {HEAD: stored(values)})
    bits = values.view("<u4")
    is_up = ((bits & 0xFFFF) > 0x8000) | ((bits & 0x1FFFF) == 0x18000)
    expected = {
        "fp16": values.astype("<f2").astype("<f4"),
        "bf16": (((bits >> 16) + is_up) << 16).view("<f4"),
    }
    for dtype, name in {"fp16": "float16", "bf16": "bfloat16"}.items():
        moerig.output(f"export model --out narrow --force --dtype {dtype}")
        assert json.loads((moerig.folder / "narrow/config.json").read_text())["torch_dtype"] == name
        moerig.output("export narrow --out wide --force --dtype fp32")
        for folder in ("narrow", "wide"):
            got = read_tensors(moerig.folder / folder)[HEAD].values().astype("<f4")
            assert got.tobytes() == expected[dtype].tobytes()


def test_only_force_replaces_a_model_and_it_spares_other_files(
    moerig: Moerig, text_run: Path, token_run: Path
) -> None:
    moerig.output("export --out model --shard-size 100KB", text_run)
    (moerig.folder / "model/README.md").write_text("mine")
    assert "--force" in moerig.refusal("export --out model", token_run)
    (moerig.folder / "model/model-00009-of-00009.safetensors.partial").write_text("of a killed export")
    assert b"no tokenizer" in moerig.attempt("export --out model --force", token_run).stderr
    assert contents(moerig.folder / "model").keys() == {"README.md", "config.json", "model.safetensors"}


def test_a_failed_export_leaves_what_was_there(moerig: Moerig, text_run: Path) -> None:
    moerig.output("export --out model", text_run)
    moerig.output("export model --out large")
    edit_tensors(moerig.folder / "large", {HEAD: stored(np.full((256, 64), 65520, np.float32))})
    before = contents(moerig.folder / "model")
    for out in ("new", "model --force"):
        assert f"{HEAD} holds a value too large for fp16" in moerig.refusal(
            f"export large --dtype fp16 --out {out}"
        )
    full = moerig.attempt("export large --out model --force", launcher=["prlimit", "--fsize=100000"])
    assert (full.returncode, b"cannot write model/model.safetensors" in full.stderr) == (1, True)
    assert contents(moerig.folder / "model") == before


def test_the_source_and_runs_are_never_written_to(moerig: Moerig, text_run: Path) -> None:
    moerig.output("export --out model", text_run)
    assert "the model to be exported" in moerig.refusal("export model --out ./model/ --force")
    assert "is a run's folder" in moerig.refusal("export model --force --out", text_run)
    assert "give --out" in moerig.refusal("export model")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--top-k 1", "--renormalise off"),
        ("--router sigmoid", "--router sigmoid"),
        ("--router expert-choice", "--router expert-choice"),
        ("--bias-rate 0.01", "--bias-rate 0.01"),
        ("--shared-experts 1", "--shared-experts 1"),
        ("--experts 1 --qk-norm projection", "--qk-norm projection"),
        ("--renormalise off", "--renormalise off"),
        ("--qk-norm projection --head-size 64", "--head-size 64"),
    ],
)
def test_a_model_that_no_family_expresses_is_refused(moerig: Moerig, options: str, named: str) -> None:
    (moerig.folder / "book.txt").write_text(prose(2000))
    moerig.output(f"train {SMALL_MODEL} --ranks 1 --steps 1 --data book.txt --out run {options}")
    assert named in moerig.refusal("export run --out model")
