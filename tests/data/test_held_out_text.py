"""Running text: which part is held out, whatever becomes of the file, and what JSONL gives."""

import json
import random
from types import SimpleNamespace

import pytest

import sut
from sut.config.files import load_config
from sut.data.examples import Examples, Sequences
from sut.data.provenance import PROVENANCE_FILES
from sut.storage.checkpoints import Checkpoints
from sut.storage.stored_task import inherit_task
from sut.tasks import make_task
from sut.tasks.running_text import READING_FILE
from tests.data.test_held_out import reopened, stored


def lines(count=300, length=30, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefgh", k=length)) + "\n" for _ in range(count)]


def config(folder, text, name="book.txt", preset="text-small", **data):
    (folder / name).write_text("".join(text))
    data = {"train": folder / name, "cache": folder, "valid_fraction": 0.1, **data}
    return load_config(preset, {"data": {"tokenizer": "char", **data}})


def valid(task):
    return "".join(task.held_out("valid").inputs)


def training(task):
    return task.decode(task.examples("train").target.tokens.tolist())


def test_a_trained_model_scores_the_text_that_it_held_out_or_refuses(tmp_path):
    text = lines()
    run = stored(config(tmp_path, text), tmp_path / "run")
    for same in (text, text + text[:100]):
        config(tmp_path, same)
        assert valid(reopened(run)) == "".join(text[270:])
    with pytest.raises(sut.UserError, match=r"held out data.valid_fraction=0.1 of"):
        valid(reopened(run, "data.valid_fraction=0.5"))
    for other in (sorted(text), text[:200], text[1:]):
        config(tmp_path, other)
        with pytest.raises(sut.UserError, match="no longer has the text"):
            valid(reopened(run))


def test_given_text_is_scored_whole_and_its_blocks_from_training_are_counted(tmp_path):
    text = lines(length=31)
    run = stored(config(tmp_path, text), tmp_path / "run")
    (given := tmp_path / "given.txt").write_text("".join(text[:10] + lines(20, 31, seed=1)))
    task = reopened(run, f"data.valid={given}")
    blocks = task.held_out("valid").inputs
    assert (len(blocks), task.seen_in_training(blocks)) == (15, 5)


def test_copies_of_the_held_out_text_are_not_trained_on(tmp_path):
    text = lines()
    task = make_task(config(tmp_path, text * 2))
    assert valid(task) == "".join(text[240:])
    assert training(task) == "".join(text[:240] * 2)
    task = make_task(config(tmp_path, text * 20))
    assert valid(task) == "".join(text[270:])
    assert training(task) == "".join(text[:270] * 20)


@pytest.mark.parametrize("length", [6, 30, 100])
def test_fine_tuning_holds_out_nothing_that_its_origin_trained_on(tmp_path, length):
    text = lines(length=length)
    origin = stored(config(tmp_path, text), tmp_path / "origin")
    for fraction in (0.1, 0.15, 0.5):
        task = inherit_task(origin, config(tmp_path, text, valid_fraction=fraction))
        assert valid(task) == "".join(text[270:])
    task = inherit_task(origin, tuning := config(tmp_path, sorted(text), valid_fraction=0.3))
    assert set(valid(task).splitlines(True)) == set(sorted(text)[210:]) & set(text[270:])
    assert valid(reopened(stored(tuning, tmp_path / "tuned", task))) == valid(task)
    with pytest.raises(sut.UserError, match="trained on all the text"):
        valid(inherit_task(origin, config(tmp_path, text[:200])))
    other = lines(length=length + 1, seed=1)
    assert valid(inherit_task(origin, config(tmp_path, other))) == "".join(other[270:])


def test_a_text_of_one_line_is_known_again_after_a_cut(tmp_path):
    text = lines(1, 20_000)[0]
    origin = stored(config(tmp_path, text), tmp_path / "origin")
    found = valid(inherit_task(origin, config(tmp_path, text[777:], valid_fraction=0.5)))
    assert 1500 < len(found) <= 2001
    assert text.endswith(found)


def test_an_earlier_run_keeps_its_reading_and_its_split_while_its_file_does(tmp_path, monkeypatch):
    records = [json.dumps({"text": line}) + "\n" for line in lines()[:100]]
    raw, cut = "".join(records), 90 * len(records[0])
    first = make_task(settings := config(tmp_path, raw, "a.jsonl"))
    first.provenance = first.provenance.noting(takes_raw_text=True)
    run = stored(settings, tmp_path / "run", first)
    ids = first.vocabulary.encode_running(raw[:cut])
    for name in (*PROVENANCE_FILES, READING_FILE):
        (run.path / name).unlink()
    blocks = Sequences.of([ids[n : n + 64] for n in range(0, len(ids), 64)])
    blocks = Sequences(blocks.tokens.astype("<u2"), blocks.starts, blocks.lengths)
    fingerprint = Examples(first.examples("train").source, blocks).fingerprint()
    progress = SimpleNamespace(data_fingerprint=fingerprint)
    monkeypatch.setattr(Checkpoints, "latest", lambda _: progress)
    assert valid(reopened(run)) == raw[cut:]

    tuned = inherit_task(run, config(tmp_path, records, "a.jsonl", valid_fraction=0.5))
    assert valid(tuned) == "".join(lines()[90:100])

    changed = config(tmp_path, sorted(records), "a.jsonl")
    with pytest.raises(sut.UserError, match="earlier release"):
        valid(reopened(run))
    assert valid(reopened(run, f"data.valid={changed.data.train}")) == "".join(sorted(records))
    (tmp_path / "a.jsonl").unlink()
    other = lines(seed=1)
    assert valid(inherit_task(run, config(tmp_path, other))) == "".join(other[270:])


def test_only_the_text_field_of_jsonl_is_modelled(tmp_path):
    documents = ['say "é"\r\nnow', "", None, "then stop\n"] * 5
    records = [json.dumps({"id": n, "body": x}) + "\n" for n, x in enumerate(documents)]
    data = {"text_field": "body", "valid": tmp_path / "a.jsonl"}
    task = make_task(config(tmp_path, records, "a.jsonl", **data))
    assert training(task) == valid(task) == 'say "é"\nnowthen stop\n' * 5
    by_line = make_task(config(tmp_path, records, "a.jsonl", "language-small", **data))
    assert by_line.held_out("valid").inputs == ['say "é"', "now", "then stop"] * 5
    for field, fault in (
        ("text", "line 1: there is no field 'text'.*'id, body'"),
        ("id", "not text"),
    ):
        with pytest.raises(sut.UserError, match=fault):
            make_task(config(tmp_path, records, "a.jsonl", text_field=field)).prepare()
