"""From parallel files to token arrays."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sut import UserError
from sut.config_files import load_config
from sut.data.parallel import ParallelFiles
from sut.data.vocabulary import Vocabulary
from sut.model import PADDING
from sut.tasks import make_task
from tests.support import TINY_TRANSLATION, number_pairs, write_parallel

PAIRS = number_pairs(50, seed=0)


@pytest.fixture
def settings(tmp_path):
    valid = write_parallel(tmp_path / "valid", PAIRS[:3])
    return [
        f"data.train={tmp_path / 'train'}",
        f"data.valid={valid}",
        f"data.cache={tmp_path / 'cache'}",
    ]


def task_of(settings):
    return make_task(load_config(TINY_TRANSLATION, settings))


def training_text(task):
    examples = task.examples("train")
    sides = (side.padded(len(examples), 300) for side in (examples.source, examples.target))
    return [
        tuple(task.decode(ids[ids != PADDING].tolist()) for ids in pair)
        for pair in zip(*sides, strict=True)
    ]


def test_unfit_pairs_are_dropped_and_counted_but_never_from_a_test_set(tmp_path, settings, command):
    unfit = [("", "eins"), ("one", " "), ("one " * 20, "eins " * 20), ("one", "eins " * 9)]
    train = write_parallel(tmp_path / "train", [*unfit, *PAIRS])
    settings += ["data.max_train_length=12", "data.max_ratio=2", f"data.test={train}"]
    report = json.loads(command("prepare", TINY_TRANSLATION, *settings, "--json").out)
    assert (report["pairs"], report["kept"]) == (54, 50)
    assert report["dropped"] == {"empty": 2, "too_long": 1, "unbalanced": 1}
    assert json.loads(Path(report["folder"], "manifest.json").read_text())["format_version"] == 1
    task = task_of(settings)
    assert isinstance(task.examples("train").source.tokens, np.memmap)
    assert training_text(task) == PAIRS
    assert list(zip(*task.held_out("test")[:2], strict=True)) == [*unfit, *PAIRS]


def test_odd_separators_never_shift_the_alignment(tmp_path, settings):
    english = "\ufeffone\x85two\r\n\r\ntwo\u2028one\r\nthree\tfive\rone\r\n"
    (tmp_path / "train.en").write_bytes(english.encode())
    (tmp_path / "train.de.gz").write_bytes(
        gzip.compress("eins zwei\n\nzwei eins\ndrei fünf".encode())
    )
    expected = [("one two", "eins zwei"), ("two one", "zwei eins"), ("three five one", "drei fünf")]
    assert training_text(task_of(settings)) == expected


def test_several_prefixes_are_joined(tmp_path, settings):
    a, b = write_parallel(tmp_path / "a", PAIRS[:20]), write_parallel(tmp_path / "b", PAIRS[20:])
    assert training_text(task_of([*settings, f"data.train={a},{b}"])) == PAIRS


def test_prepared_data_is_reused_until_the_files_change(tmp_path, settings, monkeypatch):
    write_parallel(tmp_path / "train", PAIRS)
    first = task_of(settings).prepare()
    with monkeypatch.context() as patched:
        patched.delattr(Vocabulary, "train")
        assert task_of(settings).prepare() == first
    write_parallel(tmp_path / "train", PAIRS[::-1])
    assert training_text(task_of(settings)) == PAIRS[::-1]


def test_an_interrupted_preparation_is_never_taken_for_a_finished_one(
    tmp_path, settings, monkeypatch
):
    write_parallel(tmp_path / "train", PAIRS)
    encode, calls = Vocabulary.encode, []

    def interrupted(self, lines):
        calls.append(lines)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return encode(self, lines)

    monkeypatch.setattr("sut.data.preparing.CHUNK_PAIRS", 10)
    monkeypatch.setattr(Vocabulary, "encode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        task_of(settings).prepare()
    assert training_text(task_of(settings)) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b", b"1\n2\n3\n4\n", "a has 2 lines but .*b has 4"),
        ("b", b"1\n\xfc\n", "b, line 2: this is not UTF-8"),
        ("b", b"1\r2\r", "b, line 1: carriage returns alone"),
        ("b.gz", gzip.compress(b"1\n2\n")[:-6], r"cannot read .*b\.gz"),
    ],
    ids=["counts", "encoding", "old Mac", "cut short"],
)
def test_a_fault_in_parallel_files_is_named(tmp_path, name, content, message):
    (tmp_path / "a").write_text("1\n2\n")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(ParallelFiles([(tmp_path / "a", tmp_path / name)]))


def test_a_long_test_line_is_reported_before_training(tmp_path, settings):
    write_parallel(tmp_path / "train", PAIRS)
    test = write_parallel(tmp_path / "test", [PAIRS[0], ("one " * 600, "eins")])
    with pytest.raises(UserError, match=r"test\.en, line 2: .* too long"):
        task_of([*settings, f"data.test={test}"]).prepare()


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.train((text for pair in PAIRS for text in pair), 400, "bpe")


# SentencePiece writes a space as U+2581, so that one character comes back as a space.
@given(st.text(st.characters(codec="utf-8", exclude_characters="\u2581")))
def test_characters_unseen_in_training_survive(vocabulary, text):
    assert vocabulary.decode(vocabulary.encode([text])[0]) == " ".join(text.split())


def test_an_answer_is_one_line_even_if_it_spells_a_line_feed(vocabulary):
    line_feed = vocabulary.spell(range(len(vocabulary))).index("<0x0A>")
    one, two = (ids[:-1] for ids in vocabulary.encode(["one", "two"]))
    assert vocabulary.decode([*one, line_feed, *two]) == "one two"
