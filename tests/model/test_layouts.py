"""Opening, grouped and coda blocks, logarithmic step counts, and the lone decoder."""

import jax
import numpy as np
import pytest

from sut.config import DecodeConfig
from sut.inference.search import search
from sut.model import PADDING
from sut.model.cost import count_macs, without_halting
from sut.model.halting.step_count import log_steps
from sut.model.weights import abstract_model, weights_of, with_weights
from tests.support import VOCAB, random_ids, randomised, small_config, small_model

DENSE = {
    "attention": {"heads": 2, "head_dim": 4, "window": 2},
    "feed_forward": {"hidden": 12},
    "kernels": "reference",
}
run = jax.jit(lambda model, *ids: model(*ids))


@pytest.mark.slow
def test_a_looped_group_equals_its_blocks_laid_out_in_a_row():
    settings = {**DENSE, "layout": "tagger", "halting": False}
    settings["attention"] = {**DENSE["attention"], "pattern": "strided", "pattern_width": 3}
    looped = small_model(**settings, prelude=1, group=2, steps=2, coda=1)
    order = ["prelude.0", *["blocks.0", "blocks.1"] * 2, "coda.0"]
    row = abstract_model(small_config(**settings, tied=False, steps=6), VOCAB)

    def origin(name):
        parts = name.split(".")
        return ".".join(["encoder", order[int(parts[2])], *parts[3:]]) if "blocks" in name else name

    row = with_weights(row, {name: weights_of(looped)[origin(name)] for name in weights_of(row)})
    ids = random_ids([9, 4], 9)
    a, b = run(looped, ids), run(row, ids)
    np.testing.assert_allclose(a.logits[ids >= 0], b.logits[ids >= 0], atol=1e-5)
    macs = [
        count_macs(model.config, VOCAB, {"encoder": np.asarray(x.stacks["encoder"].depth)})
        for model, x in ((looped, a), (row, b))
    ]
    assert macs[0] == macs[1]


@pytest.mark.slow
def test_the_step_count_follows_each_sequences_own_length():
    lengths = np.arange(1, 5000)
    assert (log_steps(lengths, 11) == np.ceil(np.log2(lengths)).clip(1, 11)).all()
    settings = {**DENSE, "layout": "classifier", "log_steps": True, "threshold": 1, "coda": 1}
    settings["attention"] = {**DENSE["attention"], "pattern": "strided", "pattern_width": 2}
    model = small_model(**settings)
    ids = random_ids([1, 2, 3, 4, 5, 9, 20], 20)
    depth = np.asarray(run(model, ids).stacks["encoder"].depth)
    assert depth[:, 0].tolist() == [1, 1, 2, 2, 3, 4, 4]
    assert (without_halting(model.config, {"encoder": depth})["encoder"] == depth).all()
    deeper = run(small_model(**settings, steps=5), ids)
    np.testing.assert_allclose(deeper.logits[:6], run(model, ids).logits[:6], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "changes"),
    [
        ({"pattern": "star", "normaliser": "sparsemax"}, {"layout": "decoder", "log_steps": True}),
        ({"pattern": "local"}, {"layout": "decoder", "prelude": 1, "injection": "add"}),
        ({"pattern": "fixed"}, {"prelude": 1, "group": 2, "coda": 1, "steps": 3}),
    ],
)
def test_cached_search_scores_its_answer_as_teacher_forcing_does(attention, changes):
    attention = {**DENSE["attention"], **attention, "pattern_width": 2}
    config = small_config(**{**DENSE, "attention": attention, **changes})
    model = randomised(abstract_model(config, VOCAB._replace(end=2, classes=None)), seed=3)
    source = random_ids([6, 1, 3, 0], 6)
    decode = DecodeConfig(beam=2, length_ratio=0, length_extra=7, length_penalty=3)
    allowed = np.ones(VOCAB.size, bool)
    best = jax.jit(lambda m, ids: search(m, ids, decode, allowed, 0.8).best)(model, source)
    tokens = np.asarray(best.tokens)[:, :7]
    assert (tokens[:3, -1] == 2).all()
    assert (tokens[3] == PADDING).all()

    output = run(model, source, tokens)
    log_p = np.take_along_axis(jax.nn.log_softmax(output.logits), tokens[..., None], -1)[..., 0]
    np.testing.assert_allclose(best.log_probability[:3], log_p.sum(1)[:3], atol=1e-4)
    depth = np.asarray(output.stacks["decoder"].depth)
    np.testing.assert_array_equal(best.depths[:3], depth[:3])
    assert len(np.unique(depth[depth > 0])) > 1
