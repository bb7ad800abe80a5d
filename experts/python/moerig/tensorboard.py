"""Follows a run, or all the runs of a sweep, into TensorBoard's event files, until it ends."""

import argparse
import fcntl
import itertools
import os
import shlex
import signal
import struct
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import xarray

from moerig._hdf5 import opened, read_groups

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError as error:
    sys.exit(f"moerig: {error}; run: {shlex.quote(sys.executable)} -m pip install tensorboard")

LOOK_EVERY_SECONDS = 2.0
START_SECONDS = 30.0  # in which a run may still start, or start again after a crash
EVENTS = "events.out.tfevents.{}.moerig"
OPENING = [Event(file_version="brain.Event:2")]


def curves(run: dict[str, xarray.Dataset]) -> Iterator[tuple[str, xarray.DataArray]]:
    """Each of TensorBoard's tags, with its value at each step."""
    for group in ("train", "eval"):
        yield from ((f"{group}/{name}", values) for name, values in run[f"/{group}"].items())

    load, router, comm = run["/load"], run["/router"], run["/comm"]
    is_sparse = load["owner"].values[:, 0] >= 0
    routed = load["tokens"] + load["dropped"]
    imbalance = routed.max("expert") / routed.mean("expert") - 1
    yield "load/imbalance", imbalance[:, is_sparse].mean("layer")
    yield "load/dropped_share", load["dropped"].sum(["layer", "expert"]) / routed.sum(["layer", "expert"])
    yield "router/entropy", router["entropy"][:, is_sparse].mean("layer")
    yield "router/dead_experts", router["dead_experts"].sum("layer")
    yield from ((f"imbalance/layer_{layer}", imbalance[:, layer]) for layer in np.flatnonzero(is_sparse))

    yield "comm/bytes", comm["bytes"].sum(["layer", "phase", "source", "destination"])
    for name in comm.keys() & {"exposed_seconds", "bubble_seconds"}:
        yield f"comm/{name}", comm[name].max("rank")
    for index, part in enumerate(run["/"]["part"].values):
        yield f"compute/{part}_seconds", run["/compute"]["seconds"][:, index].max("rank")
    for name in ("temperature", "power", "sm_clock"):
        for rank, values in enumerate(run["/health"][name].transpose()):
            yield f"{name}/rank_{rank}", values


class Follower:
    """Copies one trace's new rows to an event file."""

    def __init__(self, trace: Path, out: Path) -> None:
        self.trace, self.out = trace, out
        self.inode = self.changed_ns = 0
        self.is_closed = False

    def copy_new_rows(self) -> None:
        now = self.trace.stat()
        if self.is_closed and (now.st_ino, now.st_mtime_ns) == (self.inode, self.changed_ns):
            return
        if self.is_closed or now.st_ino != self.inode:
            self._start_again()
        with opened(self.trace, ["trace"]) as file:
            is_new, run = not self.rows_read, read_groups(file, self.rows_read)
            self.inode, self.changed_ns, self.is_closed = now.st_ino, now.st_mtime_ns, not file.swmr_mode
        self.out.mkdir(parents=True, exist_ok=True)
        if is_new:  # or TensorBoard would show the steps that a resume or --force took back
            for earlier in self.out.glob(EVENTS.format("*")):
                earlier.unlink()
        with self.events.open("ab") as events:
            for event in itertools.chain(OPENING if is_new else [], self._events_of(run)):
                RecordWriter(events).write(event.SerializeToString())

    def _start_again(self) -> None:
        self.events = self.out / EVENTS.format(f"{time.time():.6f}")
        self.rows_read: Counter[str] = Counter()
        self.measured: set[str] = set()
        self.step, self.clock = 0, 0.0

    def _events_of(self, run: dict[str, xarray.Dataset]) -> Iterator[Event]:
        # A trace has no time of day, so the clock runs only during training.
        train = run["/train"].fillna(0)
        steps, seconds = train["step"].values, (train["seconds"] + train.get("gap_seconds", 0)).values
        origin = self.clock if self.step else self.changed_ns / 1e9 - seconds.sum()
        steps, clocks = np.r_[self.step, steps], origin + np.r_[0, seconds.cumsum()]
        self.step, self.clock = steps[-1], clocks[-1]

        for tag, values in curves(run):
            if values.notnull().any():  # NaN throughout is a figure that this run lacks
                self.measured.add(tag)
            if tag in self.measured:
                at = values["step"].values
                for step, clock, value in zip(at, np.interp(at, steps, clocks), values.values, strict=True):
                    summary = {"value": [{"tag": tag, "simple_value": value}]}
                    yield Event(step=step, wall_time=clock, summary=summary)


def is_held(folder: Path) -> bool:
    """The command locks its --out folder while it runs."""
    if not folder.is_dir():
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return False
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)


def has_writer(trace: Path) -> bool:
    """The library locks no folder, but every trace's writer holds a record lock on it."""
    with suppress(FileNotFoundError), trace.open("rb") as file:
        found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, struct.pack("h30x", fcntl.F_WRLCK))  # a struct flock
        return struct.unpack("h30x", found) != (fcntl.F_UNLCK,)
    return False


def folder_and_traces(run: Path) -> tuple[Path, list[Path]]:
    if run.is_file():
        return run.parent, [run]
    return run, sorted(run.glob("*/trace.h5" if (run / "sweep.h5").exists() else "trace.h5"))


def follow(run: Path, out: Path | None, start_seconds: float = START_SECONDS) -> None:
    followers: dict[Path, Follower] = {}
    deadline = time.monotonic() + start_seconds
    if not folder_and_traces(run)[1]:
        print(f"Waiting for a trace in {run}", file=sys.stderr)
    while True:
        # The lock is tried first, so that the last look comes after the run's last row.
        is_live = is_held(folder_and_traces(run)[0])
        folder, traces = folder_and_traces(run)
        logs = out or folder / "tensorboard"
        is_first = not followers
        for trace in traces:
            if trace not in followers:
                own = trace.relative_to(folder).with_suffix("")
                followers[trace] = Follower(trace, logs / (own.parent if own.name == "trace" else own))
            with suppress(FileNotFoundError):  # --force has just removed it
                followers[trace].copy_new_rows()
        if traces and is_first:
            print(f"tensorboard --logdir {shlex.quote(str(logs))}", flush=True)

        unclosed = [trace for trace in traces if not followers[trace].is_closed]
        if is_live or any(map(has_writer, unclosed)):
            deadline = time.monotonic() + start_seconds
        elif traces and not unclosed:
            return
        elif time.monotonic() >= deadline:
            if not traces:
                raise FileNotFoundError(f"{run} holds no trace.h5; give the --out folder of train or sweep")
            print(f"{unclosed[0].parent} was killed, and has not been resumed", file=sys.stderr)
            return
        time.sleep(LOOK_EVERY_SECONDS)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m moerig.tensorboard", description=__doc__)
    parser.add_argument("run", metavar="RUN", type=Path, help="the folder of a run or a sweep, or a trace")
    parser.add_argument("--out", type=Path, help="the folder for the event files [RUN/tensorboard]")
    arguments = parser.parse_args()
    try:
        follow(arguments.run, arguments.out)
    except (OSError, ValueError) as error:
        print(f"moerig: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
