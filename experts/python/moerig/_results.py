"""`moerig.open`."""

import os
from collections import Counter
from pathlib import Path

import xarray

from moerig._hdf5 import kind_of, opened, read_groups

KINDS = ["trace", "sweep", "profile", "routing"]


def open(path: str | os.PathLike[str]) -> xarray.DataTree:
    """A run, a sweep, a profile or a routing file, given its folder or its .h5 file.

    A live or killed run has the steps that it has recorded so far; open it again for more. A routing file,
    which may be larger than memory, is read as it is used.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        path = _file_in(path)
    with opened(path, KINDS) as file:
        if kind_of(file) != "routing":
            return xarray.DataTree.from_dict(read_groups(file, Counter()))
    # Decoding would read all the text, and pad each token to the longest.
    store = xarray.backends.H5NetCDFStore.open(path)
    routing = xarray.DataTree(xarray.Dataset(store.get_variables(), attrs=store.get_attrs()))
    routing.set_close(store.close)
    return routing


def _file_in(folder: Path) -> Path:
    for kind in KINDS:
        if (folder / f"{kind}.h5").exists():
            return folder / f"{kind}.h5"
    raise FileNotFoundError(
        f"{folder} holds no results; give the --out folder of train, sweep or profile, or an .h5 file"
    )
