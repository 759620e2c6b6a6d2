"""In training, each sequence skips some layers of an untied model."""

import jax
import numpy as np
import pytest
from flax import nnx

from sut.model.dropout import drop_sequences
from tests.support import small_config, small_model

UNTIED = {"layout": "classifier", "tied": False, "halting": False, "steps": 2, "norm": "post"}


def test_whole_rows_are_dropped_at_the_rate():
    mask = np.arange(3) < np.full((4000, 1), 2)
    kept = np.asarray(drop_sequences(mask, 0.3, jax.random.key(0)))
    assert {tuple(row) for row in kept} == {(True, True, False), (False, False, False)}
    assert kept[:, 0].mean() == pytest.approx(0.7, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_a_skipped_layer_leaves_the_state_and_counts_as_no_depth(kernels):
    stack = small_model(**UNTIED, layer_dropout=0.5, kernels=kernels).encoder
    x, mask = np.random.default_rng(0).normal(size=(32, 3, 16)).astype("f"), np.ones((32, 3), bool)
    run = nnx.jit(lambda stack, key: stack(x, mask, key=key, hidden_states=True))
    whole, thinned = run(stack, None), run(stack, jax.random.key(0))
    assert (whole.depth == 2).all()

    first, second = np.asarray(thinned.remaining[:, :, 0]) > 0
    assert len(set(zip(first, second, strict=True))) == 4
    np.testing.assert_array_equal(thinned.depth[:, 0], first.astype(int) + second)
    for rows, expected in [
        (first & second, whole.states),
        (first & ~second, whole.hidden_states[0]),
        (~first & ~second, x),
    ]:
        np.testing.assert_allclose(thinned.states[rows], expected[rows], atol=1e-5)
    np.testing.assert_allclose(thinned.hidden_states[-1], thinned.states, atol=1e-6)


def test_a_tied_model_is_pointed_to_a_random_depth():
    with pytest.raises(ValueError, match=r"train\.depth=uniform"):
        small_config(layer_dropout=0.1)
