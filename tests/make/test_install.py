"""Installing from the source archive and from a clone, and the completion that comes with the command."""

import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
QUICK_BUILD = ["CUDA=0", "CFLAGS=-O0", f"-j{len(os.sched_getaffinity(0))}"]
INSTALLED = {"bin/moerig": 0o755, "share/bash-completion/completions/moerig": 0o644}

needs_checkout = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")


def run(*words: object, folder: Path) -> str:
    """Without the settings of the make that started the tests."""
    environment = {
        name: value for name, value in os.environ.items() if not re.match("MAKE|MFLAGS|BUILD$", name)
    }
    done = subprocess.run(
        [str(word) for word in words],
        cwd=folder,
        env={**environment, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def make_archive(folder: Path) -> Path:
    run("make", "dist", "CUDA=0", f"BUILD={folder}", folder=ROOT)
    (archive,) = folder.iterdir()
    return archive


def modes_under(folder: Path) -> dict[str, int]:
    files = [path for path in folder.rglob("*") if not path.is_dir()]
    return {str(path.relative_to(folder)): path.stat().st_mode & 0o777 for path in files}


@needs_checkout
def test_the_archive_holds_the_tracked_files_under_the_version(build: Path, tmp_path: Path) -> None:
    name = "-".join(run(build / "moerig", "--version", folder=tmp_path).split()[:2])
    archive = make_archive(tmp_path)
    assert archive.name == f"{name}.tar.gz"
    with tarfile.open(archive) as members:
        assert members.getnames() == [
            f"{name}/{path}" for path in run("git", "ls-files", folder=ROOT).splitlines()
        ]


def test_uninstall_removes_what_install_staged_and_nothing_else(build: Path, tmp_path: Path) -> None:
    prefix = tmp_path / "a stage/opt/rig's tools"
    settings = ["CUDA=0", f"BUILD={build}", f"DESTDIR={tmp_path}/a stage", "PREFIX=/opt/rig's tools"]
    run("make", "install", *settings, f"--old-file={build}/moerig", folder=ROOT)
    assert modes_under(prefix) == INSTALLED
    (prefix / "bin/other").touch()
    run("make", "uninstall", *settings, folder=ROOT)
    assert list(modes_under(prefix)) == ["bin/other"]


@needs_checkout
@pytest.mark.skipif(not os.environ.get("MOERIG_TEST_SLOW"), reason="builds it all; set MOERIG_TEST_SLOW=1")
@pytest.mark.parametrize("origin", ["archive", "clone"])
def test_an_installed_command_trains_on_two_ranks_without_its_source(origin: str, tmp_path: Path) -> None:
    source, prefix = tmp_path / "the source", tmp_path / "my tools"
    if origin == "clone":
        run("git", "clone", "--quiet", ROOT, source, folder=tmp_path)
    else:
        source.mkdir()
        run("tar", "xf", make_archive(tmp_path / "dist"), "--strip-components=1", folder=source)
    run("make", "install", f"PREFIX={prefix}", *QUICK_BUILD, folder=source)
    shutil.move(source / "README.md", tmp_path / "book.txt")
    shutil.rmtree(source)

    train = "moerig train --preset cpu --layers 1 --steps 2 --ranks 2 --data book.txt --out run --json"
    result = json.loads(
        run("env", f"PATH={prefix}/bin:{os.environ['PATH']}", *train.split(), folder=tmp_path)
    )
    assert (result["steps"], result["ranks"]) == (2, 2)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        (["tr"], ["train"]),
        (["help", "tok"], ["tokenize"]),
        (["train", "--top"], ["--top-k"]),
        (["generate", "--top-k"], []),
        (["train", "--device", "c"], ["cpu", "cuda"]),
        (["train", "--schedule", "=", "w"], ["wsd"]),
        (["train", "--data", ""], []),
        (["nonsense", "--"], []),
    ],
)
def test_completion_offers_commands_options_and_choices(
    build: Path, typed: list[str], offered: list[str]
) -> None:
    script = """source .make/completion.bash; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _moerig "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    assert run("bash", "-c", script, "bash", build / "moerig", *typed, folder=ROOT).split() == offered
