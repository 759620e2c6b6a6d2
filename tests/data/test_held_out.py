"""No row that a model trained on is scored as held out, and no path leaves in an export."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import sut
from sut.config.files import load_config
from sut.data.holdout import every_nth_example, held_out_examples
from sut.data.provenance import PROVENANCE_FILES, Provenance, text_keys
from sut.storage.checkpoints import Checkpoints
from sut.storage.export_folder import ExportFolder
from sut.storage.run_folder import RunFolder
from sut.storage.stored_task import inherit_task, open_task
from sut.tasks import choose_splits, make_task
from tests.support import write_parallel

ROWS = [(f"word{n * 37 % 101} x", "abc"[n % 3]) for n in range(100)]


def write(path, rows, header=("text", "label")):
    path.write_text("".join("\t".join(row) + "\n" for row in [header, *rows]))
    return path


def inputs(task, split):
    return {source for source, _ in task.corpus(split)}


def stored(config, folder, task=None):
    """A run as training leaves it, but for the weights."""
    run, task = RunFolder(folder), task or make_task(config)
    folder.mkdir()
    run.write_config(config)
    task.store(folder)
    task.provenance = task.provenance_after(None)
    task.provenance.store(folder)
    return run


def reopened(folder, *overrides):
    return open_task(folder, folder.read_config(overrides))


@pytest.fixture(params=["classify-small", "translate-small", "language-small"])
def case(request, tmp_path):
    """A preset that holds rows out, and a way to write its training file."""

    def save(rows):
        if request.param == "translate-small":
            return write_parallel(tmp_path / "train", rows)
        if request.param == "language-small":
            return write(tmp_path / "train.txt", [row[:1] for row in rows], ())
        return write(tmp_path / "train.tsv", rows)

    keys = {"train": save(ROWS), "cache": tmp_path, "tokenizer": "word", "valid_fraction": 0.1}
    task = make_task(config := load_config(request.param, {"data": keys}))
    return SimpleNamespace(task=task, save=save, run=stored(config, tmp_path / "run", task))


def test_valid_survives_sorting_editing_and_another_fraction(case):
    valid, trained = inputs(case.task, "valid"), inputs(case.task, "train")
    assert (len(valid), len(trained)) == (10, 90)
    case.save(sorted(ROWS))
    assert inputs(reopened(case.run), "valid") == valid
    assert inputs(reopened(case.run, "data.valid_fraction=0.5"), "valid") == valid
    case.save([*ROWS[:50], *((f"new{n}", "a") for n in range(200))])
    edited = inputs(reopened(case.run), "valid")
    assert len(edited) == 25
    assert not edited & trained
    case.save([row for row in ROWS if row[0] in trained])
    with pytest.raises(sut.UserError, match="has trained on every input"):
        reopened(case.run).held_out("valid")


def test_fine_tuning_holds_out_nothing_that_its_origin_had(case, tmp_path):
    trained = inputs(case.task, "train")
    case.save([*sorted(ROWS), *((f"new{n}", "a") for n in range(20))])
    tuned = inherit_task(case.run, config := case.run.read_config(["data.valid_fraction=0.2"]))
    valid = inputs(tuned, "valid")
    assert len(valid) == 24
    assert not valid & trained
    resumed = reopened(stored(config, tmp_path / "tuned", tuned))
    assert resumed.examples("train").fingerprint() == tuned.examples("train").fingerprint()
    assert inputs(resumed, "valid") == valid


def test_copies_of_an_input_stay_on_one_side():
    keys = text_keys([text for text, _ in ROWS] + [f" {text}  " for text, _ in ROWS[::2]])
    for taken in (
        held_out_examples(keys, 0.1, Provenance(), ""),
        every_nth_example(keys, 10, Provenance(), ""),
    ):
        assert taken.any()
        assert not np.isin(keys[taken], keys[~taken]).any()


def test_every_tenth_row_is_found_again_after_sorting():
    keys = text_keys(text for text, _ in ROWS)
    taken = every_nth_example(keys, 10, Provenance(), "")
    moved, trained = np.sort(keys), Provenance().adding(keys[~taken])
    assert set(moved[every_nth_example(moved, 10, trained, "")]) == set(keys[9::10])


@pytest.fixture
def table_config(tmp_path):
    test = write(tmp_path / "test.tsv", [("a", "new"), *(x[::-1] for x in ROWS)], ("label", "text"))
    keys = {"train": write(tmp_path / "train.tsv", ROWS), "test": test, "cache": tmp_path / "cache"}
    return load_config("classify-small", {"data": keys | {"tokenizer": "word"}})


def test_a_users_split_is_scored_as_given_with_what_training_had(table_config, tmp_path, command):
    stored(table_config, tmp_path / "run")
    (tmp_path / "train.tsv").unlink()
    (answers := tmp_path / "answers").write_text("a\n" * 101)
    scoring = ("eval", tmp_path / "run", "--split", "test", "--hypotheses", answers)
    scores = json.loads(command(*scoring, "--json").out)["splits"]["test"]
    assert (scores["examples"], scores["seen_in_training"]) == (101, 90)
    assert "seen in training" in command(*scoring).out


def test_a_task_without_keys_of_its_own_counts_by_its_tokens():
    task = make_task(load_config("a5", ["data.generated_pairs=1000"]))
    trained = task.held_out("train").inputs[-1]
    assert task.seen_in_training([trained]) is None
    task.provenance = task.provenance_after(None)
    assert task.seen_in_training([trained, f"{trained} {trained}"]) == 1


def test_an_export_has_names_and_hashes_but_no_paths(table_config, tmp_path):
    stored(table_config, tmp_path / "run", table_task := make_task(table_config))
    export, train = ExportFolder(tmp_path / "export"), tmp_path / "train.tsv"
    export.write(table_config, table_task, {}, [1])
    assert not any(str(tmp_path).encode() in x.read_bytes() for x in export.path.iterdir())
    listed = json.loads(export.marker.read_text())["data"]["train"]
    assert listed == [
        {"name": "train.tsv", "sha256": hashlib.sha256(train.read_bytes()).hexdigest()}
    ]
    for split, key in (("valid", "train"), ("test", "test")):
        with pytest.raises(sut.UserError, match=rf"data\.{key}=PATH, which had '{key}\.tsv'"):
            choose_splits(reopened(export), [split])
    write(train, sorted(ROWS))
    task = reopened(export, f"data.train={train}", f"data.cache={tmp_path}")
    assert choose_splits(task, []) == ["valid"]
    assert inputs(task, "valid") == inputs(table_task, "valid")


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    """As 93aace8 had it: the first two of three columns, single spaces, and rows by position."""
    rows = [(text.replace(" ", "   "), label, "more") for text, label in ROWS]
    train = write(tmp_path / "train.tsv", rows, ("text", "label", "note"))
    is_valid = np.random.RandomState(0).permutation(100) < 10
    trained = [row for row, valid in zip(ROWS, is_valid, strict=True) if not valid]
    keys = {"train": write(tmp_path / "share.tsv", trained), "valid": train}
    config = load_config("seq2seq-small", {"data": keys | {"cache": tmp_path, "tokenizer": "char"}})
    task = make_task(config)
    run = stored(config, tmp_path / "run", task)
    progress = SimpleNamespace(data_fingerprint=task.examples("train").fingerprint())
    monkeypatch.setattr(Checkpoints, "latest", lambda self: progress)
    run.write_config(load_config(config, {"data": {"train": train, "valid": None}}))
    for name in PROVENANCE_FILES:
        (run.path / name).unlink()
    valid = [row for row in ROWS if row not in trained]
    return SimpleNamespace(run=run, train=train, rows=rows, valid=valid)


def test_an_old_run_keeps_its_columns_spelling_and_split(old_run, tmp_path):
    moved = shutil.move(old_run.train, tmp_path / "moved.tsv")
    task = reopened(old_run.run, f"data.train={moved}")
    assert list(task.corpus("valid")) == old_run.valid
    assert task.seen_in_training([text for text, _ in ROWS]) == 90
    keys = {"train": moved, "input_field": "text", "target_field": "label", "valid_fraction": 0.5}
    tuned = inherit_task(old_run.run, old_run.run.read_config({"data": keys}))
    assert list(tuned.corpus("valid")) == old_run.valid


def test_an_old_split_that_is_lost_refuses_only_valid(old_run, tmp_path):
    write(old_run.train, sorted(old_run.rows), ("text", "label", "note"))
    task = reopened(old_run.run, f"data.test={tmp_path / 'share.tsv'}")
    with pytest.raises(sut.UserError, match="by their position"):
        task.held_out("valid")
    assert len(task.held_out("test").inputs) == 90
    assert task.seen_in_training(["word1 x"]) is None
