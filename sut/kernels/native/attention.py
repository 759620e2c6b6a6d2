"""Softmax or geometric attention for the live queries, through `attention.cc`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from sut.kernels.attended import Attended, AttentionOptions, Queries
from sut.kernels.hashing import threshold
from sut.kernels.native.calls import call


class _Inputs(NamedTuple):
    """In the order of `Input` in the C++."""

    live: Any
    start: Any
    seeds: Any
    queries: Any
    keys: Any
    values: Any
    mask: Any
    relative: Any
    directions: Any
    entries: Any
    newest_keys: Any
    newest_values: Any
    documents: Any = None


def fits(queries: Queries, attended: Attended, options: AttentionOptions) -> bool:
    is_empty = not queries.size or not attended.mask.size
    return not is_empty and options.window is None


def attend(
    live: Bool[Array, "batch length"],
    queries: Queries,
    attended: Attended,
    options: AttentionOptions,
) -> Queries:
    """In float32. Dead tokens' rows of the result are left unwritten."""
    start, causal, _, dropout, seeds = options
    attended.check(queries.shape, live.shape)
    keys, values, mask, relative, entries, newest, directions, documents = attended
    wide = partial(jax.tree.map, lambda x: jnp.asarray(x, jnp.float32))
    if entries is None or keys.dtype != jnp.bfloat16:  # A cache is too large to copy.
        keys, values = wide((keys, values))
    inputs = _Inputs(
        *(live, jnp.asarray(start, jnp.int32), seeds, wide(queries), keys, values, mask),
        *(wide(relative), wide(directions), entries, *wide(newest or (None, None))),
    )._replace(documents=None if documents is None else jnp.asarray(documents, jnp.int32))
    as_words = (
        np.uint32(threshold(dropout)).view(np.int32),
        np.float32(1 / (1 - dropout)).view(np.int32),
    )
    return _attend((causal, *map(int, as_words)), inputs).astype(queries.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: tuple[int, ...], inputs: _Inputs) -> Queries:
    return call("attention", inputs, [inputs.queries], settings)[0]


def _backward(settings: tuple[int, ...], inputs: _Inputs, dy: Queries) -> tuple[_Inputs]:
    if inputs.entries is not None or inputs.newest_keys is not None:
        return jax.vjp(lambda inputs: _attend(settings, _gathered(inputs)), inputs)[1](dy)
    names = ("queries", "keys", "values", "relative", "directions")
    reals = {name: getattr(inputs, name) for name in names}
    found = call(
        "attention_gradient", [*inputs, dy], [*reals.values()], settings, can_add=[1, 2, 3]
    )
    return (_Inputs(*[None] * len(inputs))._replace(**dict(zip(reals, found, strict=True))),)


_attend.defvjp(lambda settings, inputs: (_attend(settings, inputs), inputs), _backward)


def _gathered(inputs: _Inputs) -> _Inputs:
    """With each sequence's keys and values taken out of the cache, which only a gradient needs."""
    is_newest = (jnp.arange(inputs.mask.shape[1]) == inputs.start)[None, :, None, None]

    def whole(cached: Array, newest: Array | None) -> Array:
        x = cached if inputs.entries is None else cached[inputs.entries].astype(jnp.float32)
        return x if newest is None else jnp.where(is_newest, newest, x)

    keys, values = (
        whole(inputs.keys, inputs.newest_keys),
        whole(inputs.values, inputs.newest_values),
    )
    return inputs._replace(
        keys=keys, values=values, entries=None, newest_keys=None, newest_values=None
    )
