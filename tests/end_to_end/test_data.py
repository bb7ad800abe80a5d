"""Training on token files."""

import numpy as np

from tests.end_to_end.command import SMALL_MODEL, Moerig, write_llmc

TRAIN = f"train {SMALL_MODEL} --steps 4 --warmup 1"


def test_a_hundred_shards_of_any_format_train_as_one_file_does(moerig: Moerig) -> None:
    ids = np.random.default_rng(0).integers(0, 500, 3000)
    ids.astype("<u2").tofile(moerig.folder / "whole.bin")
    (moerig.folder / "shards").mkdir()
    for number, shard in enumerate(np.split(ids, 100)):
        write_llmc(moerig.folder / f"shards/part_{number}.bin", shard, bits=32 if number % 2 else 16)
    whole = moerig.json(f"{TRAIN} --ranks 1 --out a --data whole.bin")
    sharded = moerig.json(f"{TRAIN} --ranks 1 --out b --data shards")
    assert (sharded["loss"], sharded["val_loss"]) == (whole["loss"], whole["val_loss"])
    assert "vocab = 512\n" in (moerig.folder / "b/config.ini").read_text()


def test_an_id_that_sampling_missed_stops_every_rank_with_one_message(moerig: Moerig) -> None:
    ids = np.full(2**25 + 1, 999, "<u2")
    for block in range(512):  # the places that the scan reads
        start = (len(ids) - 4096) * block // 511
        ids[start : start + 4096] = 7
    path = moerig.folder / "large.bin"
    ids.tofile(path)
    done = moerig.attempt(f"{TRAIN} --ranks 3 --out run --data large.bin")
    path.unlink()
    errors = done.stderr.decode()
    assert "samples of the data" in errors
    assert (done.returncode, errors.count("has id 999"), errors.count("set --vocab")) == (2, 1, 1), errors
