"""A model folder's own tokenizer and its end of text, through eval, generate, train and export."""

import json
import shutil
from pathlib import Path

import pytest

from tests.end_to_end import small_tokenizer
from tests.end_to_end.command import SMALL_MODEL, Moerig
from tests.end_to_end.model_folders import edit_json
from tests.end_to_end.training_runs import prose

COUNT = "generate --temperature 0 --tokens 8 --prompt"
TUNE = "train --ranks 1 --data book.txt --steps 1 --lr 0"


@pytest.fixture
def model(moerig: Moerig, token_run: Path) -> Path:
    """The run that counts from 300, with a tokenizer that spells those ids <0> to <39>."""
    spare = [small_tokenizer.added(f"<spare {n}>", n) for n in range(small_tokenizer.END + 1, 300)]
    numbers = [small_tokenizer.added(f"<{n}>", 300 + n) for n in range(40)]
    added = small_tokenizer.describe()["added_tokens"] + spare + numbers
    small_tokenizer.write(moerig.folder / "words.json", added_tokens=added)
    (moerig.folder / "book.txt").write_text("".join(f"<{n % 40}>" for n in range(400)))
    moerig.output("export --out model --tokenizer words.json", token_run)
    return moerig.folder / "model"


def test_a_folder_reads_text_with_its_own_tokenizer(moerig: Moerig, token_run: Path, model: Path) -> None:
    assert json.loads((model / "config.json").read_text())["eos_token_id"] == small_tokenizer.END
    expected = moerig.json(f"eval {token_run} --ranks 1 --data book.txt --tokenizer words.json")
    assert moerig.json("eval model --ranks 1 --data book.txt") == expected
    assert expected["tokens"] == 399


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 3])
def test_generation_stops_at_the_end_of_text(moerig: Moerig, model: Path, ranks: int) -> None:
    edit_json(model / "config.json", {"eos_token_id": 303})
    assert moerig.output(f"{COUNT} <0><1> model --ranks {ranks}") == b"<0><1><2>\n"
    (model / "generation_config.json").write_text('{"eos_token_id": [7, 305]}')
    made = moerig.json(f"{COUNT} <0><1> model --ranks {ranks}")
    assert (made["text"], made["ids"]) == ("<2><3><4>", [302, 303, 304, 305])
    assert moerig.json(f"{COUNT} <0><1> model --ranks {ranks} --no-stop")["tokens"] == 8


def test_a_tuned_model_keeps_its_tokenizers_files_without_the_folder(moerig: Moerig, model: Path) -> None:
    edit_json(model / "config.json", {"eos_token_id": 303})
    (model / "chat_template.jinja").write_text("{{ messages }}")
    original = {path.name: path.read_bytes() for path in model.iterdir()}
    moerig.output(f"{TUNE} --init model --out first")
    shutil.rmtree(model)
    moerig.output("train --out first --resume --steps 2")
    moerig.output(f"{TUNE} --init first --out second")
    shutil.rmtree(moerig.folder / "first")
    assert moerig.json(f"{COUNT} <0><1> second")["text"] == "<2>"
    moerig.output("export second --out back")
    back = {path.name: path.read_bytes() for path in (moerig.folder / "back").iterdir()}
    assert json.loads(back.pop("config.json")) == json.loads(original.pop("config.json"))
    assert back == original

    (moerig.folder / "book.txt").write_text(prose(2000))
    moerig.output(f"{TUNE} {SMALL_MODEL} --out second --force")
    moerig.output("export second --out back --force")
    assert not (moerig.folder / "back/chat_template.jinja").exists()


def test_another_tokenizer_than_the_folders_is_refused(moerig: Moerig, model: Path) -> None:
    small_tokenizer.write(moerig.folder / "other.json")
    assert "differs from" in moerig.refusal(f"{TUNE} --init model --out run --tokenizer other.json")


def test_a_tokenizer_of_another_kind_stops_only_text(moerig: Moerig, model: Path) -> None:
    small_tokenizer.write(model / "tokenizer.json", model={"type": "Unigram"})
    assert moerig.json(f"{COUNT} 300,301 model")["ids"][:2] == [302, 303]
    for command in (
        f"{COUNT} Hello model",
        "eval model --ranks 1 --data book.txt",
        f"{TUNE} --init model --out run",
    ):
        assert "Unigram" in moerig.refusal(command)
    assert moerig.json(f"{COUNT} <0><1> model --tokenizer words.json")["text"].startswith("<2><3>")
    moerig.output("export model --out back")
    assert (moerig.folder / "back/tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
