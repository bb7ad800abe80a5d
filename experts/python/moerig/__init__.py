"""moerig from Python: `moerig.open` reads results, and `moerig.torch` has the layer for PyTorch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moerig import torch as torch
    from moerig._results import open as open
else:

    def __getattr__(name: str) -> object:
        """PyTorch and xarray are slow to import, and the command needs neither, so each waits until named."""
        if name == "torch":
            return importlib.import_module("moerig.torch")
        if name == "open":
            return importlib.import_module("moerig._results").open
        raise AttributeError(f"module 'moerig' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return ["open"]  # without torch, which help() would import
