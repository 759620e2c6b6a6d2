"""Dropout with one seed for each token, so that masks do not depend on how tokens are regrouped."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from sut.kernels.hashing import Seeds, derive, survives

# Modules take a key in training. None means inference.
Key = PRNGKeyArray | None


def split(key: Key, count: int) -> list[Key]:
    return [fold_in(key, number) for number in range(count)]


def fold_in(key: Key, number: Int[Array, ""] | int) -> Key:
    """As `jax.random.fold_in`, but cheap enough to fuse with whatever uses the new key."""
    if key is None:
        return None
    key = _typed(key)
    words = derive(derive(jax.random.key_data(key), 1), number)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def row_seeds(key: Key, rate: float, shape: tuple[int, ...]) -> Seeds | None:
    """An array of seeds of this shape, or None if nothing is to be dropped."""
    if key is None or rate == 0:
        return None
    first, second = jax.random.key_data(key)[:2]
    return derive(derive(first, jnp.arange(math.prod(shape)).reshape(shape)), second)


def dropout(
    x: Float[Array, "..."],
    rate: float,
    seeds: Seeds | None,
    counter: Int[Array, "..."] | None = None,
) -> Float[Array, "..."]:
    """`seeds` comes from `row_seeds`, and covers the leading axes of `x`.

    A seed's entries are counted in order, unless `counter` gives their places in a larger whole.
    """
    if seeds is None:
        return x
    own_axes = range(seeds.ndim, x.ndim)
    if counter is None:
        shape = (1,) * seeds.ndim + x.shape[seeds.ndim :]
        counter = jnp.zeros(shape, int)
        for axis in own_axes:
            counter = counter * shape[axis] + jax.lax.broadcasted_iota(int, shape, axis)
    kept = survives(jnp.expand_dims(seeds, own_axes), counter, rate)
    return jnp.where(kept, x * (1 / (1 - rate)), 0)


def drop_sequences(
    mask: Bool[Array, "batch length"], rate: float, key: Key
) -> Bool[Array, "batch length"]:
    """The mask without some whole rows, for layer dropout (Fan et al., 2020)."""
    seeds = row_seeds(key, rate, (len(mask), 1))
    return mask if seeds is None else mask & survives(seeds, jnp.zeros((), int), rate)


def _typed(key: PRNGKeyArray) -> PRNGKeyArray:
    """`jax.random.PRNGKey` gives an untyped key."""
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key)
