"""Each step's own change to the tied weights."""

import jax
import numpy as np
import pytest
from flax import nnx

from sut.config.files import load_config
from sut.errors import UserError
from sut.model import Transformer
from sut.model.weights import abstract_model, weights_of, with_weights
from tests.support import VOCAB, random_ids, randomised, small_config

SHAPE = {"steps": 2, "halting": False, "norm": "pre", "kernels": "reference"}


def untied_weights(weights, steps):
    """Each step's block, with its adapters multiplied out."""
    found = {name: x for name, x in weights.items() if "blocks" not in name}
    for name in [name for name in weights if ".blocks.0." in name]:
        adapter = name.replace("blocks", "adapters")
        change = weights.get(f"{adapter}.offset")
        if change is None:
            change = np.matmul(weights[f"{adapter}.down"], weights[f"{adapter}.up"])
        for step in range(steps):
            found[name.replace("blocks.0", f"blocks.{step}")] = weights[name] + change[step]
    return found


@pytest.mark.slow
def test_a_loop_with_adapters_equals_the_untied_model_of_its_sums():
    adapted = randomised(abstract_model(small_config(adapter_rank=3, **SHAPE), VOCAB))
    untied = abstract_model(small_config(tied=False, **SHAPE), VOCAB)
    untied = with_weights(untied, untied_weights(jax.device_get(weights_of(adapted)), 2))
    source, target = random_ids([5, 3], 5), random_ids([4, 2], 4, seed=1)
    logits = jax.jit(lambda model: model(source, target).logits)
    np.testing.assert_allclose(logits(adapted), logits(untied), atol=2e-4)


def test_new_adapters_add_nothing_and_no_rank_exceeds_its_matrix():
    config = small_config(layout="classifier", adapter_rank=10, **SHAPE)
    weights = jax.jit(lambda: weights_of(Transformer(config, VOCAB, rngs=nnx.Rngs(0))))()
    adapters = {name.removeprefix("encoder.adapters.0."): x for name, x in weights.items()}
    assert adapters["self_attention.key.kernel.down"].shape == (2, 16, 8)
    assert adapters["feed_forward.up.kernel.up"].shape == (2, 4, 10, 12)
    for name in (name for name in weights if "adapters" in name):
        assert np.any(weights[name]) == name.endswith(".down")


def test_an_untied_model_takes_none():
    with pytest.raises(UserError, match="adapter_rank=4 changes tied weights"):
        load_config("wmt14-transformer-base", ["model.adapter_rank=4"])
