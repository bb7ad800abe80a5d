"""Profiles of links that tc slows, whose timings are made up here."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.support.folders import VERSION_1
from tests.support.predicting import APART, Make

RATE = 1e5
PAIR = "--ranks 2 --expert-ranks 2 --batch 800 --micro-batch 4 --link"


def shaped(folder: Path, one_way_rate: float, burst_seconds: float = 0) -> Path:
    """Each of two hosts sends RATE while both do. All sizes but the largest gained the burst."""
    profile = Path(shutil.copy(VERSION_1 / "links/profile.h5", folder))
    with h5py.File(profile, "r+") as file:
        file.attrs["hosts"] = 2
        for group, sent_share in (("all_to_all", 0.5), ("all_reduce", 1)):
            sizes = np.geomspace(2**10, 2**24, file[f"{group}/bytes"].shape[1]).astype(int)
            seconds = sizes * sent_share / RATE
            seconds[:-1] = np.maximum(seconds[:-1] - burst_seconds, 1e-6)
            file[f"{group}/bytes"][0], file[f"{group}/seconds"][0] = sizes, seconds
        file["all_to_all/head_start_seconds"][0] = burst_seconds
        file["pairs/gb_per_s"][0] = one_way_rate / 1e9
    return profile


@pytest.mark.parametrize("burst_seconds", [0, 0.1])
def test_a_shared_medium_takes_as_long_as_all_its_bytes_however_uneven_and_whatever_its_burst(
    make: Make, tmp_path: Path, burst_seconds: float
) -> None:
    row = make([(0, 1), (0, 1), (0, 1), (0, 4)]).row(PAIR, shaped(tmp_path, 2 * RATE, burst_seconds))
    sent = row["exchange_bytes"] + row["allreduce_bytes"]
    assert row["step_seconds"] == pytest.approx(sent / (2 * RATE), rel=0.02)


def test_a_profile_s_overlap_cost_slows_a_step_and_is_checked(make: Make, tmp_path: Path) -> None:
    predict, profile = make(APART, experts=200), shaped(tmp_path, RATE)
    free = predict.seconds(PAIR, profile)
    with h5py.File(profile, "r+") as file:
        file["all_to_all/toll_seconds"], file["all_to_all/toll_share"] = [0.01], [0.25]
    assert predict.seconds(PAIR, profile) > free + 1
    with h5py.File(profile, "r+") as file:
        del file["all_to_all/toll_seconds"]
        file["all_to_all/toll_seconds"] = 0.01  # with no dimension
    assert "toll_seconds" in predict.refusal(PAIR, profile)
