"""Language models are compared on parts of the text, whatever their tokens and blocks."""

import json

import numpy as np
import pytest

from sut.inference.answers import Answers
from sut.inference.shared_text import FEWEST_PARTS, SharedText
from sut.tasks import make_task
from tests.data.test_documents import config, write_records
from tests.data.tokenizer_files import like_gpt, save
from tests.reports import export_untrained


def a_bit_a_character(task, text):
    """The bits of each part, from a model that spends one on each character of a token."""
    blocks = task.held_out_blocks("valid")
    needed = blocks.ids.select(text.blocks_needed(blocks))
    ids = needed.padded(len(needed), task.block_size)
    log_p = -np.log(2) * np.vectorize(lambda n: len(task.decode([max(n, 0)])))(ids)
    answers = Answers(np.arange(len(ids)), *[None] * 7, token_log_probabilities=log_p)
    return text.bits(task, blocks, [answers])


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("documents", [["one two " * 800], ["one two", "two", "one\n"] * 50])
def test_each_part_gets_the_bits_of_its_own_text(tmp_path, documents, limit):
    path = write_records(tmp_path / "a.jsonl", documents)
    pieces = {"vocabulary": save(tmp_path / "hub", like_gpt()), "block_size": 300}
    tasks = [make_task(config(tmp_path, path, valid=path, **x)) for x in ({}, pieces)]
    text = SharedText(tasks[0].held_out_blocks("valid"), limit)
    assert len(text.sizes) == (limit or max(len(documents), FEWEST_PARTS))
    np.testing.assert_allclose(a_bit_a_character(tasks[0], text), text.sizes)
    crossing = 3 if len(documents) == 1 else 0  # A token may reach into the next part.
    np.testing.assert_allclose(a_bit_a_character(tasks[1], text), text.sizes, atol=crossing + 1e-6)


@pytest.mark.slow
def test_runs_with_different_tokenizers_are_compared_by_the_byte(tmp_path, command):
    path = write_records(tmp_path / "a.jsonl", ["one two e\u0301 " * n for n in range(1, 9)])
    shared = [f"data.train={path}", f"data.valid={path}", f"data.cache={tmp_path}"]
    shared += [
        "model.width=16",
        "model.steps=1",
        "model.kernels=reference",
        "eval.batch_tokens=256",
    ]
    shared += ["model.halting=false", "model.feed_forward.experts=1", "model.feed_forward.top_k=1"]
    pieces = [f"data.vocabulary={save(tmp_path / 'hub', like_gpt())}", "data.block_size=12"]
    runs = [
        export_untrained(tmp_path / name, "text-small", *shared, *own)
        for name, own in (("a", ["data.block_size=16"]), ("b", pieces))
    ]
    found = json.loads(command("compare", *runs, f"data.valid={path}", "--json").out)
    first, second = (run["splits"]["valid"] for run in found["runs"])
    assert (found["metric"], first["parts"]) == ("bits_per_byte", second["parts"])
    assert first["bits_per_byte"] == pytest.approx(first["bits_per_character"] * 10 / 11)
    assert second["bits_per_byte"] == pytest.approx(second["bits_per_character"])
    assert second["difference"] == pytest.approx(second["bits_per_byte"] - first["bits_per_byte"])
    assert second["interval"][0] < second["difference"] < second["interval"][1]
