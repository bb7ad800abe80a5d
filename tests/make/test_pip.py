"""Installing with pip, into a fresh environment outside the checkout.

The slow tests do all that a user's pip does. The others take the compiled files of the build under test, and
the tests' own Python packages.
"""

import ast
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.make.test_install import as_built, needs_checkout, run, unpack_archive
from tests.support import chats
from tests.support.folders import ROOT
from tests.support.training_runs import PATIENCE_SECONDS, prose, started, wait_until

pytest.importorskip("hatchling")
pytestmark = needs_checkout

TRAIN = "train --preset cpu --device cpu --layers 1 --batch 2 --eval-tokens 200 --data book.txt --out run"
ALONE = ["env", "-u", "PYTHONPATH", "-u", "MOERIG_BUILD", "-u", "MOERIG_PYTHON"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]


def with_make_that_copies(build, folder):
    """A prefix for commands, under which the real make finds its goals made."""
    cuda = as_built(build)[1]
    (folder / "tools").mkdir()
    (folder / "tools/make").write_text(
        f"#!/bin/sh -e\nmkdir -p build/wheel\nfor name in moerig libmoerig.so.1; do\n"
        f'cp {shlex.quote(str(build))}/$name build/wheel; set -- "$@" -o build/wheel/$name; done\n'
        f'exec {shutil.which("make")} {cuda} "$@"\n'
    )
    (folder / "tools/make").chmod(0o755)
    return [*ALONE, f"PATH={folder}/tools:{os.environ['PATH']}"]


def wheel_of(folder, prefix, flags):
    """By way of the sdist, which must so hold all that the build reads."""
    source = unpack_archive(folder)
    run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", folder=source)
    (sdist,) = (source / "dist").iterdir()
    run(*prefix, *PIP, "wheel", *flags, "--no-deps", sdist, folder=folder)
    shutil.rmtree(source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def repository_of(folder):
    source = unpack_archive(folder)
    commit = "git -c user.name=test -c user.email=test@example.org -c commit.gpgsign=false commit -qm source"
    run("sh", "-c", f"git init -q && git add -A && {commit}", folder=source)
    return f"git+{source.as_uri()}"


def install(requirement, folder, prefix, flags):
    """Gives the new environment's bin folder."""
    home = folder / "my environment"
    venv.create(home, symlinks=True)
    if flags:
        (packages,) = home.glob("lib/*/site-packages")
        (packages / "tests.pth").write_text(
            "\n".join(path for path in sys.path if path.endswith("-packages"))
        )
    python = ["--python", home / "bin/python"]
    run(*prefix, *PIP, *python, "install", "--no-compile", *flags, requirement, folder=folder)
    return home / "bin"


@pytest.fixture(scope="module")
def wheel(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return wheel_of(folder, with_make_that_copies(build, folder), OFFLINE)


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("installed"), ALONE, OFFLINE)


def check_training(programs, folder):
    (folder / "book.txt").write_text(prose(5000))
    run(*ALONE, programs / "moerig", *TRAIN.split(), "--steps", 3, "--ranks", 2, folder=folder)
    script = """if True:
        import ctypes, moerig, moerig._native, sys
        assert not {"torch", "xarray"} & sys.modules.keys()
        run, library = moerig.open("run"), moerig._native.library_path()
        assert ctypes.CDLL(library).moerig_version and library.is_relative_to(sys.prefix)
        print([run["train/step"].values.tolist(), int(run.attrs["ranks"])])"""
    assert ast.literal_eval(run(*ALONE, programs / "python", "-c", script, folder=folder)) == [[1, 2, 3], 2]


def test_a_wheel_is_typed_and_serves_every_python_of_its_platform(build, wheel, installed):
    version = run(build / "moerig", "--version", folder=ROOT).split()[1]
    assert wheel.name == f"moerig-{version}-py3-none-linux_{os.uname().machine}.whl"
    assert list(installed.parent.glob("lib/*/site-packages/moerig/py.typed"))


def test_a_user_s_files_in_the_checkout_are_not_packed(build, tmp_path):
    source = unpack_archive(tmp_path)
    for name in (
        *("private.txt", "private.py", "LICENSE.private", "docs/private.md"),
        *("experiments/private.ini", "experts/python/moerig/.private"),
    ):
        (source / name).touch()
    run(*with_make_that_copies(build, tmp_path), sys.executable, "-m", "hatchling", "build", folder=source)
    wheel, sdist = sorted((source / "dist").iterdir())
    with zipfile.ZipFile(wheel) as built, tarfile.open(sdist) as sources:
        assert [name for name in built.namelist() + sources.getnames() if "private" in name] == []


def test_what_a_wheel_installs_trains_and_opens_the_trace(installed, tmp_path):
    check_training(installed, tmp_path)


def test_what_a_git_url_installs_trains_and_opens_the_trace(build, tmp_path):
    programs = install(repository_of(tmp_path), tmp_path, with_make_that_copies(build, tmp_path), OFFLINE)
    check_training(programs, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_pip_compiles_it_and_fetches_what_it_needs(kind, tmp_path):
    prefix = [*ALONE, "CUDA=0", "PIP_NO_CACHE_DIR=1"]
    requirement = wheel_of(tmp_path, prefix, []) if kind == "wheel" else repository_of(tmp_path)
    programs = install(requirement, tmp_path, prefix, [])
    check_training(programs, tmp_path)
    (library,) = programs.parent.glob("lib/*/site-packages/moerig/compiled/libmoerig.so.1")
    code, has_avx2 = (
        run("objdump", "-d", library, folder=tmp_path),
        "avx2" in Path("/proc/cpuinfo").read_text(),
    )
    assert ("avx2" in library.with_name("cpu-features").read_text()) == has_avx2
    assert "%ymm" in code or not has_avx2
    assert "%zmm" not in code  # AVX-512, which most rigs lack


def test_the_command_takes_signals_as_the_program_does(installed, tmp_path):
    (tmp_path / "book.txt").write_text(prose(5000))
    command = [*ALONE, installed / "moerig", *TRAIN.split(), "--steps", "1000000", "--ranks", "2"]
    with started(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        wait_until(process, (tmp_path / "run/trace.h5").exists)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == 128 + signal.SIGTERM

    reading, writing = os.pipe()
    os.close(reading)
    assert (
        subprocess.run([*ALONE, installed / "moerig", "--help"], stdout=writing).returncode == -signal.SIGPIPE
    )
    os.close(writing)


def test_chat_templates_use_the_environment_s_python_though_it_is_not_on_the_path(installed, tmp_path):
    chats.write_tokenizer(tmp_path / "model")
    chats.write_lines(tmp_path / "chats.jsonl", [{"messages": chats.exchange("Hi", "Yes")}])
    (tmp_path / "python3").symlink_to(shutil.which("false"))
    words = ["tokenize", "chats.jsonl", "--tokenizer", "model/tokenizer.json", "--out", "chats.bin"]
    run(*ALONE, f"PATH={tmp_path}:{os.environ['PATH']}", installed / "moerig", *words, folder=tmp_path)
    assert "assistant:«Yes⟨c⟩»" in chats.show(tmp_path / "chats.bin")[0]


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("moerig", b"libmpi.so.", b"libmpx.so.", r"machine lacks libmpx.*apt-get install.* libopenmpi-dev"),
        ("cpu-features", b"", b"avx9 ", "CPU lacks avx9.*from its source"),
    ],
)
def test_a_wheel_on_a_machine_that_lacks_something_says_what_to_do(
    name, old, new, words, installed, tmp_path
):
    (package,) = installed.parent.glob("lib/*/site-packages/moerig")
    file = shutil.copytree(package, tmp_path / "moerig") / "compiled" / name
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    command = [*ALONE, sys.executable, "-m", "moerig", "--version"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.match(f"moerig: this {words}", done.stderr)


@pytest.mark.parametrize("lack", ["CPPFLAGS=-nostdinc", "PATH=/absent"])
def test_a_build_that_lacks_a_library_or_make_says_how_to_get_it(lack, tmp_path):
    command = [*ALONE, "CUDA=0", "PKG_CONFIG=false", lack, sys.executable, "-m", "hatchling"]
    done = subprocess.run(
        [*command, "build", "--target", "wheel"], cwd=unpack_archive(tmp_path), capture_output=True, text=True
    )
    assert done.returncode != 0
    assert "sudo apt-get install" in done.stderr and "libhdf5-dev" in done.stderr
    assert "Traceback" not in done.stderr
