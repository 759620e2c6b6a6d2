"""The options of today's language models, against their equations in NumPy."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from sut.config.files import load_config
from sut.errors import UserError
from sut.model import VocabSpec
from sut.model.weights import abstract_model, weights_of
from tests.support import randomised, small_config

OPTIONS = {
    "layout": "decoder",
    "norm": "sandwich",
    "norm_type": "rms",
    "norm_epsilon": 0.1,
    "bias": False,
    "tie_embeddings": False,
    "scale_embeddings": False,
    "absolute_positions": False,
    "attention": {"heads": 4, "kv_heads": 2, "head_dim": 4, "positions": "none"},
    "feed_forward": {"hidden": 8, "shared_experts": 2, "activation": "swiglu"},
}
SYMBOLS = VocabSpec(9, 1, end=2)


def by_the_equations(weights, ids):
    w = {name.removeprefix("decoder.blocks.0."): np.asarray(x) for name, x in weights.items()}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * w[f"{name}.scale"]

    def attention(x):
        q = (x @ w["self_attention.query.kernel"][0]).reshape(-1, 2, 2, 4)
        k, v = ((x @ w[f"self_attention.{y}.kernel"]).reshape(-1, 2, 4) for y in ("key", "value"))
        scores = np.where(np.tri(len(x)), np.einsum("ighd,jgd->ghij", q, k) / 2, -np.inf)
        mixed = np.einsum("ghij,jgd->ighd", softmax(scores, -1), v)
        return mixed.reshape(-1, 16) @ w["self_attention.out.kernel"][0]

    def expert(x, name):
        gate, value = np.split(x @ w[f"feed_forward.{name}up.kernel"][0], 2, -1)
        return (gate * expit(gate) * value) @ w[f"feed_forward.{name}down.kernel"][0]

    def feed_forward(x):
        return expert(x, "") + expert(x, "shared.0.") + expert(x, "shared.1.")

    h = w["embedding.embedding"][ids]
    for name, sublayer in {"self_attention": attention, "feed_forward": feed_forward}.items():
        h = h + norm(sublayer(norm(h, f"residuals.{name}.norm")), f"residuals.{name}.output_norm")
    return norm(h, "decoder.final_norm") @ w["output_embedding.embedding"].T


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_the_options_follow_their_equations(kernels):
    config = small_config(steps=1, halting=False, kernels=kernels, **OPTIONS)
    model, ids = randomised(abstract_model(config, SYMBOLS)), np.array([[1, 5, 3, 8, 4, 6]])
    logits = jax.jit(lambda model: model(ids[:, :1], ids[:, 1:]).logits)(model)
    expected = by_the_equations(weights_of(model), ids[0, :-1])
    np.testing.assert_allclose(logits[0], expected, atol=1e-4)


def test_without_biases_only_a_gate_keeps_its_own():
    config = small_config(layout="classifier", norm_type="rms", bias=False, gate="copy-gate")
    assert jax.eval_shape(lambda x: x(np.ones((1, 2), int)), abstract_model(config, SYMBOLS))
    names = [name for name in weights_of(abstract_model(config, SYMBOLS)) if "bias" in name]
    assert names == [f"encoder.blocks.0.gate.{layer}.bias" for layer in ("down", "up")]


def test_groups_of_heads_must_be_equal():
    with pytest.raises(UserError, match="kv_heads=3 does not divide heads=4"):
        load_config("text-small", ["model.attention.kv_heads=3"])
