"""Dropout with one key for each token, so that masks do not depend on how tokens are regrouped."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

# Modules take a key in training. None means inference.
Key = PRNGKeyArray | None


def split(key: Key, count: int) -> list[Key]:
    return [None] * count if key is None else list(jax.random.split(key, count))


def fold_in(key: Key, number: Int[Array, ""] | int) -> Key:
    return None if key is None else jax.random.fold_in(key, number)


def row_keys(key: Key, rate: float, shape: tuple[int, ...]) -> Key:
    """An array of keys of this shape, or None if nothing is to be dropped."""
    return None if key is None or rate == 0 else jax.random.split(key, shape)


def dropout(x: Float[Array, "..."], rate: float, keys: Key) -> Float[Array, "..."]:
    """`keys` comes from `row_keys`, and covers the leading axes of `x`."""
    if keys is None:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[keys.ndim :]))
    return jnp.where(keep(keys.ravel()).reshape(x.shape), x / (1 - rate), 0)
