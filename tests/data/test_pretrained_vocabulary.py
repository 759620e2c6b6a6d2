"""A tokenizer.json keeps its ids, whatever the task."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sut
from sut.config.files import load_config
from sut.tasks import make_task
from tests.data.test_held_out import reopened, stored
from tests.data.tokenizer_files import END, START, like_gpt, like_llama, like_t5, save


def task_with(folder, spec=None, preset="text-small", **data):
    if spec:
        data["vocabulary"] = save(folder / "tokenizer", spec)
    return make_task(load_config(preset, {"data": {"cache": folder, **data}}))


@pytest.fixture(scope="module", params=[like_gpt, like_llama])
def task(request, tmp_path_factory):
    return task_with(tmp_path_factory.mktemp("task"), request.param())


def test_ids_are_the_files_own(tmp_path):
    ids = like_gpt(2**16)["model"]["vocab"]
    (text := tmp_path / "a.txt").write_text("one two one")
    task = task_with(tmp_path, like_gpt(2**16), train=text, valid=text)
    expected = [ids["one"], ids["Ġtwo"], ids["Ġone"]]
    assert task.examples("train").target.tokens.tolist() == expected
    assert task.encode("one two one") == [len(ids), *expected]
    assert task.symbols[:2] == (len(ids) + 2, task.symbols.end)
    assert task.spell(task.encode("one two\n")) == [END, "one", "▁two", "↵"]


@given(text=st.text("one tw\n\te\u0301漢😀", max_size=20))
def test_a_continuation_joins_its_prompt_with_nothing_changed(task, text):
    assert task.decode_after(task.encode("one"), task.encode_target(text)) == text
    assert task.vocabulary.lost_bits(text) == 0
    assert sum(task.vocabulary.tokenise(text, continues=True)[1]) == len(text)


@pytest.mark.parametrize("spec", [like_gpt, like_llama, like_t5])
def test_a_special_token_is_found_in_a_prompt_but_not_in_training(tmp_path, spec):
    (path := tmp_path / "a.txt").write_text(text := f"one{END}{END} two{END}")
    task = task_with(tmp_path, spec(), train=path, valid=path)
    tokens = task.examples("train").target.tokens.tolist()
    assert task.symbols.end not in tokens
    assert task.decode(tokens) == text
    assert task.encode(text)[1:].count(task.symbols.end) == 3


def test_a_stored_model_needs_only_its_folder(tmp_path):
    (text := tmp_path / "a.txt").write_text("one two\n" * 30)
    (tmp_path / "blob").write_bytes(save(tmp_path / "hub", like_gpt()).read_bytes())
    (link := save(tmp_path / "hub", like_gpt(), bos_token={"content": START})).unlink()
    link.symlink_to(tmp_path / "blob")
    for number, place in enumerate((link, link.parent)):
        data = {"vocabulary": place, "add_start_token": False, "padded_vocabulary_size": 320}
        config = load_config("text-small", {"data": {"train": text, "cache": tmp_path, **data}})
        run = stored(config, tmp_path / f"run{number}")
    shutil.rmtree(link.parent)
    task = reopened(run, f"data.valid={text}")
    assert task.spell(task.encode("") + task.encode("one")) == [START, "one"]
    assert task.answer_tokens().tolist()[-57:] == [True] + [False] * 56
    assert "".join(task.held_out("valid").inputs) == text.read_text()


def test_what_a_normaliser_loses_is_paid_for(tmp_path):
    task = task_with(tmp_path, like_gpt() | {"normalizer": {"type": "Lowercase"}})
    assert task.vocabulary.lost_bits("One") == 48 + 16


def test_a_table_is_read_with_it(tmp_path):
    (table := tmp_path / "a.tsv").write_text("text\tlabel\none two\tyes\ntwo\tno\n")
    data = {"train": table, "valid": table}
    pairs = task_with(tmp_path, like_gpt(), "seq2seq-small", **data)
    assert pairs.spell(pairs.examples("train").source[0]) == ["one", "▁two", END]
    labels = task_with(tmp_path, like_gpt(), "classify-small", start_token=START, **data)
    assert labels.spell(labels.examples("train").source[1]) == [START, "two", END]


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        ({"end_token": "</s>"}, "no token '</s>'"),
        ({"padded_vocabulary_size": 10}, "less than the 264 tokens"),
        ({"vocabulary": "{}/tokenizer_config.json"}, "is no tokenizer"),
        ({"vocabulary": "{}/alone"}, "Set data.end_token"),
        ({"vocabulary": "{}/.."}, "there is no .*tokenizer.json"),
        ({"vocabulary": None, "end_token": END}, "is for a tokenizer.json"),
        ({"block_size": None, "add_start_token": False}, "is for running text"),
    ],
)
def test_a_mistake_is_named(tmp_path, data, fault):
    path = save(folder := tmp_path / "model", like_gpt())
    (folder / "alone").mkdir()
    shutil.copy(path, folder / "alone")
    data = {k: x.format(folder) if isinstance(x, str) else x for k, x in data.items()}
    with pytest.raises(sut.UserError, match=fault):
        task_with(tmp_path, **{"vocabulary": path} | data)
