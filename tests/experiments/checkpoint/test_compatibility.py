"""This build opens the files of version_1/, and finds in them what the build that wrote them did."""

import csv

import h5py
import numpy as np
import pytest

from tests.support.command import Moerig
from tests.support.folders import SWEEP, VERSION_1
from tests.support.model_folders import read_tensors
from tests.support.small_tokenizer import read_llmc
from tests.support.sweeping import column, logs
from tests.support.training_runs import arrays

# Another processor's BLAS rounds otherwise.
ROUNDING = 1e-4


def figure(moerig: Moerig, name: str, index: int = 2) -> list[float]:
    """A column of a report's figure, by default that of its values."""
    with (moerig.folder / f"figures/{name}.csv").open(newline="", encoding="utf-8") as file:
        return [float(row[index] or "nan") for row in list(csv.reader(file))[1:]]


def assert_keeps_datasets(name: str, moerig: Moerig, new_name: str) -> None:
    """What people's scripts read is still written, with the same type and dimensions."""
    old, new = arrays(VERSION_1 / name), arrays(moerig.folder / new_name)
    for path, values in old.items():
        assert (new[path].dtype, new[path].ndim) == (values.dtype, values.ndim), path
    with h5py.File(VERSION_1 / name) as old_file, h5py.File(moerig.folder / new_name) as new_file:
        assert set(old_file.attrs) <= set(new_file.attrs)


@pytest.mark.parametrize(("run", "has_config"), [("plain", True), ("ornate", True), ("ornate", False)])
def test_a_run_resumes_as_it_went_on_then(stored: Moerig, run: str, has_config: bool) -> None:
    if not has_config:
        (stored.folder / run / "config.ini").unlink()
    assert stored.json(f"train --resume --out {run}")["steps"] == 60
    then, now = arrays(VERSION_1 / run / "trace.h5"), arrays(stored.folder / run / "trace.h5")
    for name in ("train/step", "train/loss", "train/grad_norm", "train/learning_rate", "eval/loss"):
        np.testing.assert_allclose(now[name], then[name], rtol=10 * ROUNDING, err_msg=name)
    for name, values in then.items():
        kept = {60: 50, 3: 2}.get(len(values), 0)  # steps and evaluations, up to the checkpoint
        np.testing.assert_array_equal(now[name][:kept], values[:kept], err_msg=name)
    assert len(now["comm/stage_bytes"]) == len(now["comm/step"])
    for file in ("trace.h5", "checkpoint.h5"):
        assert_keeps_datasets(f"{run}/{file}", stored, f"{run}/{file}")


def test_changed_data_is_refused_though_the_checkpoint_has_only_a_fingerprint(stored: Moerig) -> None:
    (stored.folder / "data.txt").write_text("other words " * 100)
    assert "its length or its contents differ" in stored.refusal("train --resume --out plain --ranks 1")


def test_a_config_repeats_its_run(stored: Moerig) -> None:
    stored.output("train --config ornate/config.ini --out again")
    then, now = (arrays(stored.folder / run / "trace.h5")["train/loss"] for run in ("ornate", "again"))
    np.testing.assert_allclose(now[:10], then[:10], rtol=ROUNDING)


def test_eval_gives_each_token_its_loss_and_experts_again(stored: Moerig) -> None:
    result = stored.json("eval plain --data data.txt --ranks 1 --routing again.h5")
    then, now = arrays(VERSION_1 / "routing.h5"), arrays(stored.folder / "again.h5")
    assert result["loss"] == pytest.approx(then["loss"].mean(), rel=ROUNDING)
    for name, values in then.items():
        np.testing.assert_allclose(now[name], values, atol=ROUNDING, err_msg=name)
    assert_keeps_datasets("routing.h5", stored, "again.h5")


def test_a_token_file_is_read_whole_and_written_alike(stored: Moerig) -> None:
    result = stored.json("eval ornate --data tokens.bin --ranks 1")
    assert result["tokens"] == len(read_llmc(VERSION_1 / "tokens.bin")) - 1
    assert result["loss"] == pytest.approx(2.814176, rel=ROUNDING)
    stored.output("tokenize data.txt --tokenizer tokenizer.json --out again.bin")
    assert (stored.folder / "again.bin").read_bytes() == (VERSION_1 / "tokens.bin").read_bytes()


def test_generate_gives_the_same_text(stored: Moerig) -> None:
    result = stored.json("generate plain --prompt the --temperature 0 --tokens 20")
    assert result["text"] == "n then then then the"


def test_export_holds_every_weight(stored: Moerig) -> None:
    stored.output("export plain --out model")
    weights = [
        v for name, v in arrays(VERSION_1 / "plain/checkpoint.h5").items() if name.startswith("weights/")
    ]
    exported = [tensor.values() for tensor in read_tensors(stored.folder / "model").values()]
    theirs, ours = (np.sort(np.concatenate(part, axis=None)) for part in (exported, weights))
    np.testing.assert_array_equal(theirs, ours)
    loss = stored.json("eval model --data data.txt --ranks 1 --context 8")["loss"]
    assert loss == pytest.approx(arrays(VERSION_1 / "routing.h5")["loss"].mean(), rel=ROUNDING)


def test_report_draws_a_run_a_profile_and_a_sweep(stored: Moerig) -> None:
    stored.output("report plain links grid --figures figures")
    trace, profile = arrays(VERSION_1 / "plain/trace.h5"), arrays(VERSION_1 / "links/profile.h5")
    for name, expected in {
        "loss": trace["train/loss"],
        "validation-loss": trace["eval/loss"],
        "gradient-norm": trace["train/grad_norm"],
        "entropy": trace["router/entropy"].mean(axis=1),
        "bandwidth": profile["all_to_all/bus_gb_per_s"][0],
        "loss-by-top-k": [arrays(VERSION_1 / "grid/top-k=1_seed=0/trace.h5")["eval/loss"][-1], np.nan],
    }.items():
        np.testing.assert_allclose(figure(stored, name), expected, rtol=1e-6, err_msg=name)
    sent = trace["comm/bytes"][..., 0, 1].sum() / 60e6  # the figure leaves out the first steps
    assert figure(stored, "traffic", 3)[1] == pytest.approx(sent, rel=0.03)
    assert figure(stored, "pair-bandwidth", 3)[1] == pytest.approx(
        profile["pairs/gb_per_s"][0, 0, 1], rel=1e-5
    )


def test_predict_takes_a_run_s_traffic_and_a_profile_s_link(stored: Moerig) -> None:
    (prediction,) = stored.json("predict plain --link links --expert-ranks 2")["predictions"]
    sent = arrays(VERSION_1 / "plain/trace.h5")["comm/bytes"].sum() / 60
    assert (prediction["link"], prediction["ranks"]) == ("links:mpi", 2)
    assert prediction["exchange_bytes"] == pytest.approx(sent, rel=0.05)


def test_profile_replays_a_run_and_writes_what_it_did_then(stored: Moerig) -> None:
    stored.output("profile --replay plain --max-bytes 1KB --out again")
    assert_keeps_datasets("links/profile.h5", stored, "again/profile.h5")


def test_a_sweep_goes_on_without_repeating_its_run(stored: Moerig) -> None:
    (loss, _) = column(stored, "val_loss")
    stored.output(f"{SWEEP} --vary top-k=1,2,9 --out grid")
    assert list(logs(stored)) == ["top-k=2_seed=0"]
    assert (column(stored, "status"), column(stored, "val_loss")[0]) == (
        ["finished", "finished", "skipped"],
        loss,
    )
    assert_keeps_datasets("grid/sweep.h5", stored, "grid/sweep.h5")
