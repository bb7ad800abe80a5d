"""Reads moerig's HDF5 files into xarray's datasets, also while a run writes to one."""

import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray

FORMAT_VERSION = 1
SCALE_ATTRIBUTES = {"CLASS", "NAME", "DIMENSION_LABELS", "DIMENSION_LIST", "REFERENCE_LIST"}


@contextmanager
def opened(path: Path, kinds: list[str]) -> Iterator[h5py.File]:
    """A file of one of these kinds. Its `swmr_mode` says that its writer has not closed it."""
    path.open("rb").close()  # for the system's own error
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path} is not an HDF5 file; give the --out folder of a command, or an .h5 file")
    try:
        with _open(path) as file:
            if kind_of(file) not in kinds:
                raise ValueError(f"{path} is not a {' or '.join(kinds)} file of moerig's")
            if file.attrs["format_version"] > FORMAT_VERSION:
                raise ValueError(f"{path} has a newer format than this moerig reads; use a newer moerig")
            yield file
    except (OSError, KeyError, RuntimeError) as error:  # h5py raises each of these for damage
        raise OSError(f"{path} is damaged or cut short ({error}); copy it again") from error


def _open(path: Path) -> h5py.File:
    try:
        return h5py.File(path)
    except OSError:  # a live or killed run's file opens only for SWMR
        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        # HDF5 tries damaged metadata again after 1, 2, 4... ns, so its own 100 tries never end.
        ctypes.CDLL(h5py.h5p.__file__).H5Pset_metadata_read_attempts(ctypes.c_int64(access.id), 28)
        return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_SWMR_READ, access))


def kind_of(file: h5py.File) -> str:
    return str(_decoded(file.attrs.get("format"))).removeprefix("moerig ")


def read_groups(file: h5py.File, rows_read: Counter[str]) -> dict[str, xarray.Dataset]:
    """Each group by its path, with the whole rows after `rows_read`, which it advances for the next call."""
    groups = [file]
    for group in groups:  # which grows meanwhile
        groups += [item for item in group.values() if isinstance(item, h5py.Group)]
    datasets = {item.name: item for group in groups for item in group.values() if item not in groups}
    scales = {name: _scales_of(dataset) for name, dataset in datasets.items()}

    rows = {}
    for scale in {along[0] for along in scales.values() if datasets[along[0]].maxshape[0] is None}:
        series = [datasets[name] for name, along in scales.items() if along[0] == scale]
        rows[scale] = _whole_rows(series, rows_read[scale])
        rows_read[scale] = rows[scale].stop

    def variable(name: str) -> xarray.Variable:
        dimensions = [scale.rpartition("/")[2] for scale in scales[name]]
        values = datasets[name][rows.get(scales[name][0], ())]
        return xarray.Variable(dimensions, _decoded(values), _attributes(datasets[name]))

    def contents(group: h5py.Group) -> xarray.Dataset:
        own = {key: variable(item.name) for key, item in group.items() if item.name in datasets}
        return xarray.Dataset(own, attrs=_attributes(group)).set_coords(own.keys() & {"step"})

    return {group.name: contents(group) for group in groups}


def _scales_of(dataset: h5py.Dataset) -> list[str]:
    return [dataset.name] if dataset.is_scale else [dimension[0].name for dimension in dataset.dims]


def _whole_rows(series: list[h5py.Dataset], first: int) -> slice:
    """Those from `first` on that all the series have. A row's step is written last, and is 0 until then."""
    end = max(first, min(map(len, series)))
    steps = next(dataset for dataset in series if dataset.name.endswith("/step"))[first:end]
    return slice(first, first + len(np.trim_zeros(steps, "b")))


def _attributes(item: h5py.Group | h5py.Dataset) -> dict[str, Any]:
    """Texts come as a list, since xarray cannot save an array of them as an attribute."""
    found = {name: _decoded(item.attrs[name]) for name in item.attrs if name not in SCALE_ATTRIBUTES}
    return {
        name: value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind == "U" else value
        for name, value in found.items()
    }


def _decoded(value: Any) -> Any:
    """h5py gives text as bytes."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        return np.array([_decoded(text) for text in value.flat], str).reshape(value.shape)
    return value
