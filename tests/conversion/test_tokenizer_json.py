"""An exported tokenizer gives the ids of the vocabulary that it was made from."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from sut.config import Config
from sut.config.files import load_config
from sut.conversion.tokenizer_json import tokenizer_files
from sut.errors import UserError
from sut.tasks import make_task
from tests.conversion.support import TEXT

AWKWARD = ["<s>", "</s>", "<unk>", "<0x41>", "e\u0301", "é", "\u2581", "日", "🙂", "aaa", "a"]
SPACES = [" ", " ", " ", "  ", "\n", "\t", "\r\n", "\x1c", "\x85", "\xa0", "\u2028"]
TEXTS = st.lists(st.sampled_from([*TEXT.split(), *AWKWARD]) | st.sampled_from(SPACES), max_size=12)


def task_with(tokenizer, block_size, folder):
    words = np.random.default_rng(0).choice([*TEXT.split(), "<unk>", "é", "aaaaa", " "], (200, 8))
    (folder / "train.txt").write_text("".join(f"{' '.join(x)}\n" for x in words), encoding="utf-8")
    data = {"task": "language", "tokenizer": tokenizer, "block_size": block_size}
    data |= {"train": folder / "train.txt", "cache": folder / "cache", "vocabulary_size": 350}
    return make_task(load_config(Config(), {"data": data, "model.layout": "decoder"}))


@pytest.mark.parametrize("block_size", [None, 16], ids=["lines", "running"])
@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
def test_the_ids_are_the_same(kind, block_size, tmp_path):
    task = task_with(kind, block_size, tmp_path)
    files = tokenizer_files(task, 16)
    tokenizer, options = Tokenizer.from_str(json.dumps(files["tokenizer.json"])), {}
    as_text = files["tokenizer_config.json"]["split_special_tokens"]
    if hasattr(tokenizer, "compile"):  # From version 1.
        tokenizer, options = tokenizer.compile(), {"encode_special_tokens": as_text}
    else:
        tokenizer.encode_special_tokens = as_text

    @settings(max_examples=40)
    @given(TEXTS.map("".join))
    def check(text):
        ids = task.encode(text)
        assert list(tokenizer.encode(text, **options).ids) == ids
        if 0 not in ids:  # Each spells the unknown in its own way.
            assert tokenizer.decode(ids) == task.decode(ids) or not block_size

    check()
    assert tokenizer.decode(task.encode("The ferry left")) == "The ferry left"


def test_a_unigram_model_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="of the type unigram"):
        tokenizer_files(task_with("unigram", 16, tmp_path), 16)
