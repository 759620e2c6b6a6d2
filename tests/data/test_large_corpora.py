"""What lets a corpus outgrow memory gives the same results. Its sizes are made small here."""

import json
import os
from io import StringIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sut
from sut.config import TrainConfig
from sut.data import digests, json_records, mapped_arrays
from sut.data.batching import TrainingBatches, shuffled
from sut.data.passages import Passages
from sut.data.provenance import text_keys
from sut.data.word_vocabulary import WordVocabulary
from sut.storage.data_files import identify_files
from sut.storage.stored_task import inherit_task
from sut.tasks import make_task
from sut.tasks.data_checks import prepare_and_check
from tests.data.test_documents import config, documents_of, write_records
from tests.data.test_held_out import reopened, stored
from tests.data.test_held_out_text import lines, valid


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("sut.data.appending.BATCH_CHARACTERS", 500)


@pytest.mark.parametrize("damage", [False, True])
def test_tokenising_goes_on_from_where_it_was_stopped(tmp_path, monkeypatch, small_batches, damage):
    settings = config(tmp_path, write_records(tmp_path / "a.jsonl", documents := lines(60)))
    encode, calls = WordVocabulary.encode_stream, []

    def counted(self, pieces, continues):
        calls.append(pieces)
        if documents[40] in pieces and calls.count(pieces) == 1:
            raise KeyboardInterrupt
        return encode(self, pieces, continues)

    monkeypatch.setattr(WordVocabulary, "encode_stream", counted)
    with pytest.raises(KeyboardInterrupt):
        make_task(settings).examples("train")
    with next(tmp_path.glob(".cache/.partial*/text.ids")).open("r+b") as file:
        file.seek(0, os.SEEK_SET if damage else os.SEEK_END)
        file.write(b"half a batch")
    assert documents_of(make_task(settings)) == documents
    assert calls.count(calls[0]) == 1 + damage


@pytest.mark.parametrize("fraction", [None, 0.1])
def test_a_cached_start_reads_no_text_but_sees_a_change(tmp_path, monkeypatch, fraction):
    path = write_records(tmp_path / "a.jsonl", lines(60))
    held_out = None if fraction else write_records(tmp_path / "b.jsonl", ["abc"])
    settings = config(tmp_path, path, valid=held_out, valid_fraction=fraction)
    monkeypatch.setattr(digests, "_WORTH_A_WAIT", 0)
    monkeypatch.setattr(digests, "_TICK", 0.01)

    def start():
        task = make_task(settings)
        prepare_and_check(task, settings)
        identify_files(settings.data, task.known_digests())
        return task.examples("train").fingerprint(), task.provenance_after(None).keys.tolist()

    first, opened, open_file = start(), [], type(path).open
    monkeypatch.setattr(
        type(path), "open", lambda x, *a, **k: opened.append(x) or open_file(x, *a, **k)
    )
    assert start() == first
    assert path not in opened
    before = path.stat()
    write_records(path, lines(60, seed=1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start()[0] != first[0]


def test_the_split_and_the_keys_do_not_depend_on_the_window(tmp_path, monkeypatch):
    short = lines(400, 9)
    texts = {"a": short[370:390] + short, "b": short * 5, "c": lines(200, seed=1) + short[:20]}

    def found(cache):
        for name, text in texts.items():
            (path := tmp_path / f"{name}.txt").write_text("".join(text))
            settings = config(tmp_path, path, valid_fraction=0.2, cache=tmp_path / cache)
            task = inherit_task(run, settings) if name == "c" else make_task(settings)  # noqa: F821
            run = stored(settings, tmp_path / f"{cache}-{name}", task)
            tokens = task.examples("train").target.tokens.tolist()
            yield valid(task), tokens, reopened(run).provenance.keys.tolist()

    whole = list(found("whole"))
    monkeypatch.setattr(mapped_arrays, "WINDOW", 64)
    assert list(found("windows")) == whole
    assert whole[2][2] == sorted(set(whole[2][2]))


def test_a_fraction_holds_out_no_more_than_memory_can(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sut.data.text_split.MAX_HELD_OUT", 310)
    path = write_records(tmp_path / "a.jsonl", documents := lines(100))
    (task := make_task(config(tmp_path, path, valid_fraction=0.5))).prepare()
    assert (documents_of(task), valid(task)) == (documents[:90], "".join(documents[90:]))
    assert "holds out only the last" in capsys.readouterr().err


def test_a_long_line_is_cut_where_stored_models_cut_it():
    assert Passages.of(lines(1, 400)).ends.tolist() == [
        7,
        52,
        84,
        131,
        170,
        179,
        200,
        244,
        275,
        323,
        337,
        401,
    ]


@given(st.text("ab \n\t\xa0e\u0301", min_size=1, max_size=12))
def test_a_passage_has_the_key_of_its_text(text):
    assert Passages.of([text]).keys.tolist() == text_keys(StringIO(text)).tolist()


@settings(max_examples=30)
@given(st.integers(1, 3000), st.integers(0, 9))
def test_a_shuffle_that_is_never_written_out_is_a_permutation(count, seed):
    order = shuffled(np.arange(count), count, np.random.default_rng(seed))
    assert sorted(order) == list(range(count))
    assert count < 1000 or abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.15


def test_an_epoch_of_very_many_blocks_has_each_once_in_a_new_order(tmp_path, monkeypatch):
    monkeypatch.setattr("sut.data.text_preparation.MANY_BLOCKS", 16)
    examples = make_task(config(tmp_path, write_records(tmp_path / "a.jsonl", lines(9)))).examples(
        "train"
    )
    batches = TrainingBatches(examples, TrainConfig(batch_tokens=40))
    assert (examples.are_many, batches.per_epoch) == (True, 8)
    rows = np.concatenate([batches[update].target for update in range(16)])
    first, second = np.split(rows[rows[:, 0] >= 0], 2)
    blocks = examples.target.tokens.reshape(-1, 4).tolist()
    assert sorted(first.tolist()) == sorted(second.tolist()) == sorted(blocks)
    assert blocks != first.tolist() != second.tolist()


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_is_read_a_record_at_a_time(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(json_records, "MAX_RECORD", 64)
    records = [{"text": line} for line in lines(20)]
    (path := tmp_path / "a.json").write_text(text := json.dumps(records, indent=indent))
    numbers = range(2, 62, 3) if indent else [1] * 20
    assert list(json_records.json_records(path)) == list(zip(numbers, records, strict=True))
    long = json.dumps({"text": "a" * 200})
    for bad, fault in (
        (text[:-9], "no JSON array"),
        (text + "[]", "more follows"),
        (f"[{long}]", "line 1: this record has over 64"),
        (f"\n{long}", "line 2: this record has over 64"),
    ):
        path.write_text(bad)
        with pytest.raises(sut.UserError, match=fault):
            list(json_records.json_records(path))
