"""From parallel files to token arrays."""

import gzip
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2

from sut import UserError
from sut.config.files import load_config
from sut.data.corpus import ParallelFiles, read_aligned
from sut.data.subword_vocabulary import SubwordVocabulary
from sut.model import PADDING
from sut.tasks import make_task
from sut.tasks.data_checks import prepare_and_check
from sut.tasks.synthetic.task import look_up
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
        patched.delattr(SubwordVocabulary, "train")
        assert task_of(settings).prepare() == first
    write_parallel(tmp_path / "train", PAIRS[::-1])
    assert training_text(task_of(settings)) == PAIRS[::-1]


def test_an_interrupted_preparation_is_never_taken_for_a_finished_one(
    tmp_path, settings, monkeypatch
):
    write_parallel(tmp_path / "train", PAIRS)
    encode, calls = SubwordVocabulary.encode, []

    def interrupted(self, lines):
        calls.append(lines)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return encode(self, lines)

    monkeypatch.setattr("sut.data.preparation.CHUNK_PAIRS", 10)
    monkeypatch.setattr(SubwordVocabulary, "encode", interrupted)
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


@pytest.mark.parametrize("ending", ["\n", "\r\n", " \n\n"])
def test_one_side_may_end_in_blank_lines(tmp_path, ending):
    a, b = tmp_path / "a", tmp_path / "b"
    a.write_bytes(f"1\n2\n{ending}".encode())
    b.write_text("1\n2\n")
    for sides in ((a, b), (b, a)):
        assert list(ParallelFiles([sides])) == [("1", "1"), ("2", "2")]
    assert read_aligned(a, ["x", "y"], "test", "hypothesis") == ["1", "2"]
    assert read_aligned(b, ["x", "y", ""], "test", "hypothesis") == ["1", "2", ""]
    a.write_bytes(f"1\n2\n{ending}3\n".encode())
    with pytest.raises(UserError, match="b has 2"):
        list(ParallelFiles([(a, b)]))
    with pytest.raises(UserError, match="the test split has 2"):
        read_aligned(a, ["x", "y"], "test", "hypothesis")


@pytest.mark.parametrize(
    ("valid", "more", "message"),
    [
        ([PAIRS[0], ("one", "eins " * 600)], [], r"valid\.de, line 2: .* too long"),
        ([], [], r"the valid split has no examples. Check .*valid\.en"),
        (
            [("one " * 20, "eins")],
            ["model.attention.pattern=" + "/".join(["1" * 16] * 16)],
            "masks",
        ),
        (PAIRS[:1], ["train.batch_tokens=4"], "cannot hold the longest"),
    ],
    ids=["long reference", "empty", "masks", "batch"],
)
def test_preparing_refuses_what_training_would(tmp_path, settings, valid, more, message):
    write_parallel(tmp_path / "train", PAIRS)
    write_parallel(tmp_path / "valid", valid)
    config = load_config(TINY_TRANSLATION, settings + more)
    with pytest.raises(UserError, match=message):
        prepare_and_check(make_task(config), config)


def test_a_long_line_of_plain_text_is_numbered_with_the_blank_ones(tmp_path):
    (text := tmp_path / "text").write_text("one two\n\n\n" + "one " * 600 + "\ntwo one\n")
    settings = [f"data.train={text}", f"data.valid={text}", f"data.cache={tmp_path / 'cache'}"]
    with pytest.raises(UserError, match=r"text, line 4: 'one one .* too long"):
        make_task(load_config("language-small", settings)).prepare()


@pytest.mark.parametrize("preset", ["translate-small", "language-small"])
def test_a_comma_in_a_path_is_named_as_the_cause(tmp_path, preset):
    (folder := tmp_path / "news, 2024").mkdir()
    write_parallel(folder / "train", PAIRS)
    task = make_task(load_config(preset, [f"data.train={folder / 'train'}"]))
    with pytest.raises(UserError, match=r"cannot find .* A comma separates paths in data.train"):
        task.examples("train")


@pytest.mark.parametrize(
    ("key", "message"),
    [("data.train", "cannot find"), ("model.attention.pattern", "file of masks")],
)
def test_the_home_of_no_user_is_only_a_missing_file(key, message):
    with pytest.raises(UserError, match=message):
        task_of([f"{key}=~no-such-user/train"]).examples("train")


def test_references_beyond_the_length_limit_are_announced(tmp_path, settings, capsys):
    write_parallel(tmp_path / "train", PAIRS)
    write_parallel(tmp_path / "valid", [PAIRS[0], ("one", "eins " * 25)])
    task_of(settings).prepare()
    warning = capsys.readouterr().err.partition("warning: ")[2]
    assert warning.startswith("1 of 2 references in valid reach the length limit")
    assert "decode.length_extra=23 would fit" in warning
    task_of([*settings, "decode.length_extra=23"]).prepare()
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "unfit"),
    [("max_train_length=48", ("one " * 60, "eins " * 60)), ("max_ratio=2.5", ("one", "eins " * 9))],
)
def test_losing_most_pairs_must_be_the_users_choice(tmp_path, settings, capsys, key, unfit):
    def prepare(*chosen, stored=None):
        config = load_config("translate-small", settings).chosen_by_user(chosen)
        task = make_task(config, stored)
        return task, task.prepare()["kept"]

    write_parallel(tmp_path / "train", [unfit] * 48 + [("one", "eins")] * 2)
    loss = f"48 of 50 training pairs (96%) are dropped: 48 over data.{key}."
    with pytest.raises(UserError, match=f"set data.{key} yourself") as refusal:
        prepare("data.train")
    assert loss in str(refusal.value)
    task, kept = prepare(f"data.{key.partition('=')[0]}")
    assert kept == 2
    assert f"warning: {loss}" in capsys.readouterr().err
    task.store(tmp_path)
    assert prepare(stored=tmp_path)[1] == 2  # A run that has begun goes on.

    write_parallel(tmp_path / "train", [unfit] * 10 + PAIRS)
    assert prepare()[1] == 50
    assert "warning: 10 of 60 training pairs" in capsys.readouterr().err


def test_losing_every_pair_names_only_the_key_at_fault(tmp_path, settings):
    write_parallel(tmp_path / "train", [("one " * 2000, "eins " * 2000)] * 3)
    message = r"3 over data.max_train_length=256. .*train.en, line 1. Raise [\w.]+length.$"
    with pytest.raises(UserError, match=message):
        task_of(settings).prepare()


DAMAGE = {
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "emptied": lambda path: path.write_text("{}"),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damaged_file_in_the_cache_is_built_again(
    tmp_path, settings, capsys, damage, has_checksums
):
    write_parallel(tmp_path / "train", PAIRS)
    report = task_of(settings).prepare()
    unread = ("manifest.json", "checksums.json")
    files = [path for path in tmp_path.glob("cache/*/*") if path.name not in unread]
    assert len(files) == 6
    for path in files:
        if not has_checksums:
            path.with_name("checksums.json").unlink()
            task_of(settings).prepare()
        assert "damaged" not in capsys.readouterr().err
        whole = path.read_bytes()
        DAMAGE[damage](path)
        assert task_of(settings).prepare() == report
        assert path.read_bytes() == whole
        assert "is damaged, so it is being prepared again" in capsys.readouterr().err


def test_two_swapped_tokens_in_the_cache_are_noticed(tmp_path, settings):
    write_parallel(tmp_path / "train", pairs := [("one two", "eins zwei"), *PAIRS])
    path = Path(task_of(settings).prepare()["folder"], "source.ids")
    ids = path.read_bytes()
    path.write_bytes(ids[2:4] + ids[:2] + ids[4:])
    assert training_text(task_of(settings)) == pairs


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def test_decomposed_text_is_prepared_and_read_as_composed_text(tmp_path, settings):
    tasks = []
    for form in (str, decomposed):
        write_parallel(tmp_path / "train", [(a, form(b)) for a, b in PAIRS])
        tasks.append(task := task_of(settings))
        assert training_text(task) == PAIRS
    assert tasks[0].vocabulary.model == tasks[1].vocabulary.model
    task.store(tmp_path)
    reopened = make_task(load_config(TINY_TRANSLATION, settings), stored=tmp_path)
    assert reopened.spell(reopened.encode(decomposed("fünf"))) == ["▁fünf", "</s>"]
    stored = sentencepiece_model_pb2.ModelProto.FromString(reopened.vocabulary.model)
    assert stored.normalizer_spec.name == "nfc"


def test_a_vocabulary_of_the_first_release_takes_text_as_typed(tmp_path, settings, vocabulary):
    pairs = [(a, decomposed(b)) for a, b in PAIRS]
    write_parallel(tmp_path / "train", pairs)
    (tmp_path / "vocabulary.model").write_bytes(vocabulary.model)
    task = make_task(load_config(TINY_TRANSLATION, settings), stored=tmp_path)
    assert training_text(task) == pairs
    assert task.encode("fünf") != task.encode(decomposed("fünf"))
    assert task.score([decomposed("fünf")], ["fünf"])["chrf"] < 100


@pytest.mark.parametrize(
    ("paragraph", "word"),
    [
        ("elephant giraffe " * 300, "giraffe"),
        ("长颈鹿" * 30_000, "长颈鹿"),
        ("giraffe ▅", "giraffe"),
    ],
    ids=["long", "unspaced", "reserved mark"],
)
@pytest.mark.parametrize("headings", [[], ["Chapter one"]], ids=["alone", "with a heading"])
def test_the_vocabulary_is_learnt_from_every_line(paragraph, word, headings):
    vocabulary = SubwordVocabulary.train([*headings, paragraph], 400, "bpe")
    pieces = vocabulary.spell(range(len(vocabulary)))
    assert any(word in piece for piece in pieces)


@pytest.fixture(scope="module")
def vocabulary():
    return SubwordVocabulary.train((text for pair in PAIRS for text in pair), 400, "bpe")


# SentencePiece writes a space as U+2581, so that one character comes back as a space.
@pytest.mark.slow
@given(st.text(st.characters(codec="utf-8", exclude_characters="\u2581")))
def test_characters_unseen_in_training_survive(vocabulary, text):
    assert vocabulary.decode(vocabulary.encode([text])[0]) == " ".join(text.split())


def test_an_answer_is_one_line_even_if_it_spells_a_line_feed(vocabulary):
    line_feed = vocabulary.spell(range(len(vocabulary))).index("<0x0A>")
    one, two = (ids[:-1] for ids in vocabulary.encode(["one", "two"]))
    assert vocabulary.decode([*one, line_feed, *two]) == "one two"


def test_a_name_is_found_however_its_accents_are_typed():
    assert look_up([decomposed("é"), "É", "ü"], ["a", "é", decomposed("ü")]) == [1, 1, 2]
    assert look_up([decomposed("é"), "é", "É"], ["é", decomposed("é"), "É"]) == [1, 0, 2]
