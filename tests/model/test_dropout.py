"""The hashed masks behave as independent draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sut.model.dropout import dropout, fold_in, row_seeds, split

RATE, SHAPE = 0.2, (1024, 512)


def kept(key):
    return np.asarray(dropout(jnp.ones(SHAPE), RATE, row_seeds(key, RATE, SHAPE[:1]))) > 0


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


@pytest.mark.slow
def test_the_rate_holds_in_rows_and_columns_with_binomial_spread():
    mask = kept(jax.random.key(0))
    assert mask.mean() == pytest.approx(1 - RATE, abs=0.002)
    for axis in (0, 1):
        spread = (RATE * (1 - RATE) / SHAPE[axis]) ** 0.5
        assert mask.mean(axis).std() == pytest.approx(spread, rel=0.15)


@pytest.mark.slow
def test_neighbours_and_related_keys_are_uncorrelated():
    key = jax.random.key(0)
    mask, limit = kept(key), 4.5 / np.prod(SHAPE) ** 0.5
    for axis in (0, 1):
        assert max(correlation(mask, np.roll(mask, lag, axis)) for lag in range(1, 35)) < limit
    first, second = split(key, 2)
    others = [kept(k) for k in (first, second, fold_in(first, 1), fold_in(second, 0))]
    masks = [mask, kept(jax.random.key(1)), *others]
    assert max(correlation(a, b) for i, a in enumerate(masks) for b in masks[:i]) < limit


def test_a_key_of_bare_words_is_the_same_key():
    bare, typed = (fold_in(make(3), 0) for make in (jax.random.PRNGKey, jax.random.key))
    np.testing.assert_array_equal(kept(bare), kept(typed))
