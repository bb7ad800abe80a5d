"""Has make build the command and the library for a wheel. Make's settings come from the environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# A wheel travels, if only through pip's cache, so it is not built for this CPU alone. But without these, the
# CPU's quantised products take several times as long.
COMMON_FEATURES = ["avx2", "fma", "f16c"]


class WheelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # the checkout's package finds the checkout's build
            self.make("build")
            return
        here = [] if "CPU_FLAGS" in os.environ else Path("/proc/cpuinfo").read_text().split()
        features = [name for name in COMMON_FEATURES if name in here]
        compiled = self.make("build/wheel", CPU_FLAGS=" ".join(f"-m{name}" for name in features))
        Path(self.root, "build/wheel/cpu-features").write_text(" ".join(features))
        for file in [*compiled, "build/wheel/cpu-features", ".make/debian-packages"]:
            build_data["force_include"][file] = f"moerig/compiled/{Path(file).name}"
        # There is no extension module, so one wheel serves every Python.
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
        build_data["pure_python"] = False

    def make(self, folder: str, **defaults: str) -> list[str]:
        if not shutil.which("make"):
            packages = " ".join(Path(self.root, ".make/debian-packages").read_text().split())
            sys.exit(f"moerig needs make. On Debian or Ubuntu, run: sudo apt-get install {packages}")
        files = [f"{folder}/moerig", f"{folder}/libmoerig.so.1"]
        # pip's PYTHONPATH hides the environment's packages, where make looks for PyTorch's NCCL.
        environment = {"PYTHON": sys.executable, **defaults, **os.environ, "PYTHONPATH": ""}
        command = ["make", f"-j{len(os.sched_getaffinity(0))}", f"BUILD={folder}", *files]
        if subprocess.run(command, cwd=self.root, env=environment).returncode != 0:
            sys.exit("moerig did not build; the lines above say why.")
        return files
