import json

import jax
import numpy as np
import pytest
from flax import nnx

from sut.config import Config
from sut.conversion.folding import fold, folded_config
from sut.model.weights import abstract_model, weights_of, with_weights
from tests.conversion.support import (
    exported,
    logits_of,
    opened,
    seeded_model,
    stored_logits,
    stored_outputs,
)
from tests.support import VOCAB, random_ids, small_model

KERNEL = "feed_forward.up.kernel"


@pytest.fixture
def folded(imported, command, tmp_path):
    def call(blocks, rank):
        options = ("--blocks", blocks, "--rank", rank, "--out", tmp_path / f"{blocks}-{rank}")
        report = json.loads(command("fold", imported / "llama", *options, "--json").out)
        return opened(report["folder"]), report

    return call


@pytest.mark.slow
def test_full_rank_gives_the_original_logits(folded):
    model, report = folded(2, "full")
    assert (report["blocks"], report["steps"], report["rank"]) == (2, 2, 16)
    logits = logits_of(model, stored_outputs("llama")["ids"])
    np.testing.assert_allclose(logits, stored_logits("llama"), atol=1e-4)


@pytest.mark.slow
def test_an_encoder_with_experts_folds_exactly():
    parts = {"layout": "classifier", "injection": "add", "attention": {"heads": 1, "head_dim": 4}}
    untied = small_model(tied=False, halting=False, steps=2, kernels="reference", **parts)
    config = folded_config(Config(model=untied.config), VOCAB, blocks=1, rank=None)
    weights = fold(weights_of(untied), config, VOCAB)
    looped = with_weights(abstract_model(config.model, VOCAB), jax.device_put(weights))
    logits = nnx.jit(lambda ids, *models: [model(ids).logits for model in models])
    np.testing.assert_allclose(*logits(random_ids([5, 3], 5), looped, untied), atol=1e-4)


def test_both_stacks_are_folded():
    untied = small_model(tied=False, halting=False, steps=2)
    config = folded_config(Config(model=untied.config), VOCAB, blocks=1, rank=2)
    needed = weights_of(abstract_model(config.model, VOCAB))
    weights = fold(weights_of(untied), config, VOCAB)
    assert jax.tree.map(np.shape, weights) == jax.tree.map(np.shape, needed)


def test_a_low_rank_keeps_the_mean_and_the_largest_singular_values(folded, imported):
    original, (model, report) = opened(imported / "llama"), folded(2, 3)
    assert report["parameters"] == model.parameters < report["parameters_before"]
    assert report["parameters_before"] == original.parameters
    layers = np.stack([original.weights[f"decoder.blocks.{n}.{KERNEL}"] for n in (1, 3)])
    shared = np.asarray(model.weights[f"decoder.blocks.1.{KERNEL}"])
    np.testing.assert_allclose(shared, layers.mean(0), atol=1e-6)
    down, up = (
        np.asarray(model.weights[f"decoder.adapters.1.{KERNEL}.{x}"]) for x in ("down", "up")
    )
    left_out = np.linalg.svdvals(layers - shared)[..., 3:]
    error = np.square(layers - shared - down @ up).sum()
    assert error == pytest.approx(np.square(left_out).sum(), rel=1e-4)


def test_rank_0_has_no_adapters(folded):
    assert not [name for name in folded(1, 0)[0].weights if "adapters" in name]


def test_adapters_can_learn_where_nothing_is_left(folded):
    """The gradient of `up` is that of the weight, times `down`."""
    weights = folded(4, 2)[0].weights
    down, up = (
        np.asarray(weights[f"decoder.adapters.0.{KERNEL}.{x}"])[0, 0] for x in ("down", "up")
    )
    assert not up.any()
    np.testing.assert_allclose(down.T @ down, np.eye(2), atol=1e-6)


def test_balancing_biases_are_averaged_unless_the_fold_must_be_exact(command, refused, tmp_path):
    model = seeded_model(
        {"model": {"tied": False, "feed_forward.experts": 2}, "loss.balance": "bias"}
    )
    words = ("fold", exported(model, tmp_path / "run"), "--blocks", 1, "--out", tmp_path / "out")
    assert "selection_bias" in refused(*words, "--rank", "full")
    assert "share its mean" in command(*words, "--rank", 2).err


def test_what_cannot_be_folded(imported, refused, tmp_path):
    def message(run, blocks, rank):
        return refused("fold", run, "--blocks", blocks, "--rank", rank, "--out", tmp_path / "out")

    assert "4 layers. Choose from 1, 2, 4" in message(imported / "llama", 3, 2)
    assert "'half' is neither" in message(imported / "llama", 2, "half")
    assert "already has a loop" in message("logic-pretrained", 1, 2)
    injected = seeded_model({"model": {"tied": False, "injection": "add"}})
    assert "model.injection=add" in message(exported(injected, tmp_path / "run"), 2, 2)
    assert not (tmp_path / "out").exists()
