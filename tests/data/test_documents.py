"""Corpora of many files and documents: which are read, how they are packed, and how scored."""

import gzip
import json
import math

import duckdb
import numpy as np
import pytest

import sut
from sut.config.files import load_config
from sut.data.corpus import find_files
from sut.data.vocabulary import END
from sut.storage.stored_task import inherit_task
from sut.tasks import make_task
from sut.tasks.running_text import READING_FILE
from tests.data.test_held_out import reopened, stored
from tests.data.tokenizer_files import like_gpt, like_llama, save

DOCUMENTS = ["one two", "two\n\n one é", "one\n", "two two one"]


def write_records(path, documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps({"text": x}) + "\n" for x in documents).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def config(folder, train, **data):
    data = {"train": train, "valid_fraction": None, "cache": folder / ".cache", **data}
    return load_config("text-small", {"data": {"block_size": 4, **data}})


def documents_of(task):
    tokens = task.examples("train").target.tokens
    *documents, rest = np.split(tokens, np.flatnonzero(tokens == task.symbols.end) + 1)
    assert not len(rest)
    return [task.decode(ids.tolist()) for ids in documents]


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus [1]").mkdir()
    write_records(folder / "a.jsonl.gz", [DOCUMENTS[0], "", None])
    duckdb.execute(
        f"COPY (SELECT ? AS text) TO '{tmp_path}/b.PARQUET' (FORMAT parquet)", DOCUMENTS[1:2]
    )
    (tmp_path / "b.PARQUET").rename(folder / "b.PARQUET")
    (folder / "c.txt").write_bytes(b"\xef\xbb\xbfone\r\n")
    write_records(folder / "d" / "a.jsonl", DOCUMENTS[3:])
    for other in ("README.md", "_SUCCESS", ".DS_Store"):
        (folder / other).write_text("no document")
    return folder


def test_a_folder_or_a_glob_gives_its_documents_in_order_with_no_padding(tmp_path, corpus):
    task = make_task(config(tmp_path, corpus))
    assert task.symbols.packed
    assert documents_of(task) == DOCUMENTS
    assert set(task.examples("train").target.lengths[:-1]) == {4}
    assert documents_of(make_task(config(tmp_path, corpus / "**/*.jsonl*"))) == DOCUMENTS[::3]
    named_like_a_glob = write_records(corpus / "[a].jsonl.gz", ["two"])
    assert documents_of(make_task(config(tmp_path, named_like_a_glob))) == ["two"]
    with pytest.raises(sut.UserError, match="matches no files"):
        make_task(config(tmp_path, corpus / "*.csv")).prepare()


def test_a_held_out_file_in_the_training_folder_is_not_trained_on(tmp_path, corpus):
    task = make_task(config(tmp_path, corpus, valid=corpus / "c.txt", test=corpus / "d"))
    assert documents_of(task) == DOCUMENTS[:2]
    with pytest.raises(sut.UserError, match=r"also in data\.valid"):
        make_task(config(tmp_path, corpus, valid=corpus)).prepare()


@pytest.mark.parametrize(("pattern", "cache"), [("", "cache"), ("**/*", "")])
def test_runs_and_caches_in_the_training_folder_are_no_data(tmp_path, monkeypatch, pattern, cache):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_records(tmp_path / "sut" / "remote" / "a.jsonl", ["a copy"])
    write_records(tmp_path / "mine" / "run.json", DOCUMENTS)
    settings = config(tmp_path, tmp_path / pattern, cache=tmp_path / cache)
    stored(settings, tmp_path / "run")
    assert make_task(settings).read("train").files == [tmp_path / "mine" / "run.json"]


def test_notes_beside_plain_shards_are_left_out_and_other_strays_refused(tmp_path):
    for name in ("README.md", "LICENSE.txt", "dataset_info.json", "license plates.txt"):
        (tmp_path / name).write_text("one two")
    assert find_files("train", str(tmp_path)) == [tmp_path / "license plates.txt"]
    (tmp_path / "download.sh").write_text("one two")
    with pytest.raises(sut.UserError, match=r"download\.sh is of another kind"):
        find_files("train", str(tmp_path))
    assert len(find_files("train", f"{tmp_path}/**/*")) == 2


def test_a_run_cannot_share_its_folder_with_the_shards(corpus, refused):
    for name in (corpus, corpus / "*.jsonl*"):
        assert "looks for data" in refused(
            "train", "lm-small", f"data.train={name}", "--out", corpus
        )


def test_a_link_to_a_file_without_a_suffix_is_read_as_its_own_name_says(tmp_path):
    (link := tmp_path / "shard.jsonl").symlink_to(write_records(tmp_path / "blob", DOCUMENTS))
    task = make_task(config(tmp_path, link, valid=link))
    assert documents_of(task) == task.held_out_blocks("valid").documents == DOCUMENTS


def test_a_single_plain_file_has_no_end_token(tmp_path, corpus):
    task = make_task(config(tmp_path, corpus / "c.txt"))
    assert not (task.symbols.packed or task.answer_tokens()[END])
    assert END not in task.examples("train").target.tokens


def test_a_model_that_has_learnt_the_end_token_may_write_it(tmp_path, corpus):
    run = stored(config(tmp_path, corpus), tmp_path / "run")
    tuned = inherit_task(run, config(tmp_path, corpus / "c.txt"))
    assert (tuned.symbols.packed, tuned.answer_tokens()[END]) == (False, True)
    imported = make_task(config(tmp_path, None, vocabulary=save(tmp_path / "hub", like_gpt())))
    assert imported.answer_tokens()[imported.symbols.end]


def test_held_out_blocks_stay_within_a_document_and_count_its_bytes(tmp_path, corpus):
    task = make_task(config(tmp_path, corpus / "a.jsonl.gz", valid=corpus))
    blocks = task.held_out("valid").inputs
    assert blocks == [x[n : n + 4] for x in DOCUMENTS for n in range(0, len(x), 4)]
    assert END not in task.examples("valid").target.tokens
    scores = make_task(config(tmp_path, corpus)).score_likelihood(-6 * math.log(2), 2, [" é"])
    assert (scores["bits_per_byte"], scores["bits_per_character"]) == pytest.approx((2, 3))


@pytest.mark.parametrize("spec", [like_gpt, like_llama])
def test_a_long_document_has_the_ids_that_it_would_have_whole(tmp_path, spec, monkeypatch):
    monkeypatch.setattr("sut.system.text._CHUNK", 16)
    monkeypatch.setattr("sut.data.appending.BATCH_CHARACTERS", 150)
    documents = ["one two \n\n  two one two" * 9, "two one " * 30, "漢字" * 40]
    path = write_records(tmp_path / "a.jsonl", documents)
    task = make_task(config(tmp_path, path, valid=path, vocabulary=save(tmp_path / "hub", spec())))
    whole = list(map(task.vocabulary.encode_prompt, documents))
    expected = [n for ids in whole for n in (*ids, task.symbols.end)]
    assert task.examples("train").target.tokens.tolist() == expected
    assert task.held_out_ids("valid").tokens.tolist() == [n for ids in whole for n in ids]
    assert task.held_out_blocks("valid").documents == documents
    assert "".join(task.held_out("valid").inputs) == "".join(documents)


def test_an_earlier_run_still_joins_its_documents(tmp_path):
    path = write_records(tmp_path / "a.jsonl", DOCUMENTS)
    run = stored(settings := config(tmp_path, path, valid=path), tmp_path / "run")
    (run.path / READING_FILE).unlink()
    task, joined = reopened(run), "one two\ntwo\n\n one é\none\ntwo two one\n"
    assert not task.symbols.packed
    assert task.decode(task.examples("train").target.tokens.tolist()) == joined
    assert task.held_out("valid").inputs == [joined[n : n + 4] for n in range(0, len(joined), 4)]
    assert documents_of(inherit_task(run, settings)) == DOCUMENTS


def test_a_remote_folder_gives_its_documents_and_its_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "copies"))
    write_records(tmp_path / "far" / "a.jsonl", DOCUMENTS)
    save(tmp_path / "hub", like_gpt())
    task = make_task(
        config(tmp_path, f"file://{tmp_path}/far", vocabulary=f"file://{tmp_path}/hub")
    )
    assert task.symbols.packed
    assert documents_of(task) == DOCUMENTS


def test_a_model_without_data_asks_for_text_to_score(tmp_path):
    vocabulary = save(tmp_path / "hub", like_gpt())
    imported = make_task(config(tmp_path, None, vocabulary=vocabulary, valid_fraction=0.02))
    with pytest.raises(sut.UserError, match=r"data\.valid=FILE"):
        imported.held_out("valid")


def test_a_shard_in_another_compression_is_named_as_one(tmp_path):
    (path := tmp_path / "a.jsonl.zst").write_bytes(b"\x28\xb5\x2f\xfd")
    with pytest.raises(sut.UserError, match="Unpack it"):
        make_task(config(tmp_path, path, valid=path)).prepare()
