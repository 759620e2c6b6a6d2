"""A label for each token of a user's table."""

import json

import numpy as np
import pytest

from sut.config.files import load_config
from sut.errors import UserError
from sut.tasks import make_task

TAGS = {"the": "DET", "a": "DET", "cat": "NOUN", "dog": "NOUN", "sees": "VERB"}


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    texts = [rng.choice(list(TAGS), rng.integers(2, 7)) for _ in range(60)]
    rows = [f"{' '.join(x)}\t{' '.join(map(TAGS.get, x))}\n" for x in texts]
    (tmp_path / "train.tsv").write_text("text\ttags\n" + "".join(rows))
    return tmp_path / "train.tsv"


def paths(table):
    return [f"data.train={table}", f"data.cache={table.parent / 'cache'}"]


def task_of(table, *settings):
    return make_task(load_config("tag-small", [*paths(table), *settings]))


@pytest.mark.slow
def test_it_learns_and_tags_words_that_it_never_saw(command, table, tmp_path):
    small = (
        "model.width=16 model.steps=1 model.halting=false model.feed_forward.experts=1 "
        "model.feed_forward.top_k=1 model.dropout=0 optimizer.name=adam optimizer.warmup=1 "
        "optimizer.learning_rate=0.03 train.updates=30 train.buckets=1 train.batch_tokens=128 "
        "train.trackers=none"
    )
    run = tmp_path / "run"
    assert command("train", "tag-small", *paths(table), *small.split(), "--out", run).status == 0
    scores = json.loads(command("eval", run, "--json").out)["splits"]["valid"]
    assert scores["accuracy"] == scores["token_accuracy"] == 1
    known, unknown = command("predict", run, stdin=b"a  dog sees\nthe emu\n").out.splitlines()
    assert (known, len(unknown.split())) == ("DET NOUN VERB", 2)


def test_accuracy_counts_rows_and_token_accuracy_tokens(table):
    task = task_of(table)
    scores = task.score(["DET NOUN", "DET DET VERB"], ["DET NOUN", "DET NOUN VERB"])
    assert scores == {"accuracy": 0.5, "token_accuracy": 0.8}
    assert task.judge("DET DET VERB", "DET NOUN VERB") == (True, "1 of 3 wrong")


def test_characters_take_a_character_each(tmp_path):
    (table := tmp_path / "train.csv").write_text("text,tags\nab c,BE-S\nc ab,S-BE\nabab,BEBE\n")
    task = task_of(table, "data.tokenizer=char")
    assert task.prepare()["labels"] == ["-", "B", "E", "S"]
    assert task.spell(task.encode("ab c")) == ["a", "b", "▁", "c"]
    assert task.decode(task.encode_target("BE-S")) == "BE-S"


@pytest.mark.parametrize("key", ["train", "valid", "test"])
def test_a_row_with_too_few_labels_is_named_by_its_line(table, key):
    (bad := table.with_name("bad.tsv")).write_text(table.read_text() + "a cat sees\tDET NOUN\n")
    with pytest.raises(UserError, match=r"bad.tsv, line 62: 'a cat sees' has 3 words and 2 labels"):
        task_of(table, f"data.{key}={bad}").prepare()


def test_held_out_labels_must_be_those_of_training_in_any_case(table):
    (test := table.with_name("test.tsv")).write_text("text\ttags\na cat\tdet Noun\n")
    assert task_of(table, f"data.test={test}").held_out("test").references == ["DET NOUN"]
    test.write_text("text\ttags\na cat\tDET PET\n")
    with pytest.raises(UserError, match="line 2: 'PET' is not a label of training"):
        task_of(table, f"data.test={test}").prepare()


def test_subwords_are_refused(table):
    with pytest.raises(UserError, match="Set it to word or char"):
        task_of(table, "data.tokenizer=bpe")
