"""moerig.open, held to h5py and to what the command prints."""

import csv
import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import moerig as package
from tests.support.folders import VERSION_1
from tests.support.sweeping import SWEEP, assert_all_end
from tests.support.training_runs import ENDLESS, PHASES, arrays

xarray = pytest.importorskip("xarray")


@pytest.mark.parametrize("name", ["plain/trace.h5", "grid/sweep.h5", "links/profile.h5", "routing.h5"])
def test_a_stored_file_opens_whole_with_its_text_as_str(name):
    tree = package.open(VERSION_1 / name)
    for path, stored in arrays(VERSION_1 / name).items():
        expected = [text.decode() for text in stored.flat] if stored.dtype.kind in "SO" else stored.ravel()
        np.testing.assert_array_equal(tree[path].values.ravel(), expected, path)
        assert tree[path].shape == stored.shape
    assert tree.attrs["moerig_version"] == "0.1.0"
    assert package.open(str((VERSION_1 / name).parent)).identical(tree)


@pytest.mark.parametrize("name", ["plain", "grid", "links", "routing.h5"])
def test_xarray_can_save_what_is_opened(name, tmp_path):
    tree = package.open(VERSION_1 / name)
    tree.to_netcdf(tmp_path / "saved.nc")
    assert xarray.open_datatree(tmp_path / "saved.nc", decode_timedelta=False).equals(tree)


def test_a_run_is_indexed_by_names_and_steps(runner):
    printed = runner.train("run", ranks=2, steps=6, trace_every=2, eval_every=3)
    run = package.open(runner.folder / "run")
    assert run["train/loss"].attrs == {"units": "nats/token"}
    assert run["eval/loss"]["step"].values.tolist() == [3, 6]
    assert run["eval/loss"][-1] == pytest.approx(printed["val_loss"])
    assert run["comm/bytes"].dims == ("step", "layer", "phase", "source", "destination")
    assert run["comm/bytes"]["phase"].values.tolist() == PHASES
    assert run["load/tokens"].sel(step=4, layer=1).sum() == 5 * 16 * 2  # batch, context and k


def test_a_live_run_gains_steps_and_a_killed_one_keeps_them(runner):
    with runner.live("run", **ENDLESS) as process:
        early = package.open(runner.folder / "run")
        runner.wait_for_rows(process, "run", early["train"].sizes["step"] + 1)
        assert package.open(runner.folder / "run")["train"].sizes["step"] > early["train"].sizes["step"]
    killed = package.open(runner.folder / "run")
    assert killed["train/step"].values.tolist() == list(range(1, runner.rows("run") + 1))
    assert (killed["load/tokens"].sum("expert") == 5 * 16 * 2).all()
    assert killed["train/loss"].sel(step=early["train/step"]).equals(early["train/loss"])


def test_rows_that_are_not_whole_are_left_out(tmp_path):
    shutil.copy(VERSION_1 / "plain/trace.h5", tmp_path)
    with h5py.File(tmp_path / "trace.h5", "r+") as file:
        file["train/grad_norm"].resize(57, axis=0)
        file["load/step"][58:] = 0
        file["eval/step"][2] = 0
    run = package.open(tmp_path)
    assert [len(run[name]) for name in ("train/loss", "load/tokens", "comm/bytes")] == [57, 58, 60]
    assert [len(run[name]) for name in ("eval/loss", "routing/sample")] == [2, 2]


def test_a_sweep_has_its_csv_s_figures_and_any_path(moerig, sweep_data):
    name = os.fsdecode(b"caf\xc3\xa9 \xff.txt")
    (moerig.folder / "data.txt").rename(moerig.folder / name)
    moerig.output(SWEEP.replace("--data data.txt", "--vary experts=2,4"), "--data", name)
    assert_all_end(moerig.folder)
    sweep = package.open(moerig.folder / "grid")
    with (moerig.folder / "grid/sweep.csv").open(errors="replace") as file:
        expected = {int(row["experts"]): float(row["val_loss"]) for row in csv.DictReader(file)}
    means = sweep["results/val_loss"].groupby(sweep["options/experts"]).mean()
    assert means.to_series().to_dict() == pytest.approx(expected, rel=1e-5)
    assert sweep["options/data"].values[0].endswith("café \ufffd.txt")


def test_a_routing_file_spells_its_text_and_stays_on_disk(stored):
    (stored.folder / "text.txt").write_text("the router sends é")
    stored.output("eval plain --ranks 1 --data text.txt --routing new.h5 --routing-scores")
    routing = package.open(stored.folder / "new.h5")
    assert not any(routing[name].variable._in_memory for name in ("text", "scores"))
    assert routing["text"].dtype == object  # and not as wide as the longest token, which takes reading all
    assert "".join(routing["text"].values) == "the router sends <0xC3>"
    assert package.open(stored.folder / "new.h5")["scores"].sum("expert").values == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("absent", FileNotFoundError, "No such file"),
        ("..", FileNotFoundError, "give the --out folder"),
        ("data.txt", ValueError, "not an HDF5 file"),
        ("plain/checkpoint.h5", ValueError, "not a trace or sweep"),
    ],
)
def test_what_is_no_result_is_refused_by_name(name, error, words):
    with pytest.raises(error, match=words) as refusal:
        package.open(VERSION_1 / name)
    assert str(VERSION_1 / name) in str(refusal.value)


def test_a_newer_format_is_refused(tmp_path):
    shutil.copy(VERSION_1 / "plain/trace.h5", tmp_path)
    with h5py.File(tmp_path / "trace.h5", "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(ValueError, match="use a newer moerig"):
        package.open(tmp_path)


def test_a_trace_that_is_cut_short_gives_an_error_and_no_hang(tmp_path):
    whole = (VERSION_1 / "plain/trace.h5").read_bytes()
    (tmp_path / "trace.h5").write_bytes(whole[: len(whole) // 2])
    command = [sys.executable, "-c", "import moerig; moerig.open('.')"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "trace.h5 is damaged or cut short" in done.stderr
