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
    documents: Any = None


def fits(queries: Queries, attended: Attended, options: AttentionOptions) -> bool:
    is_empty = not queries.size or not attended.mask.size
    return not is_empty and options.window is None and attended.entries is None


def attend(
    live: Bool[Array, "batch length"],
    queries: Queries,
    attended: Attended,
    options: AttentionOptions,
) -> Queries:
    """In float32. Dead tokens' rows of the result are left unwritten."""
    start, causal, _, dropout, seeds = options
    attended.check(queries.shape, live.shape)
    keys, values, mask, relative, _, directions, documents = attended
    wide = partial(jax.tree.map, lambda x: jnp.asarray(x, jnp.float32))
    inputs = _Inputs(
        *(live, jnp.asarray(start, jnp.int32), seeds, *wide((queries, keys, values)), mask),
        *wide((relative, directions)),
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
    names = ("queries", "keys", "values", "relative", "directions")
    reals = {name: getattr(inputs, name) for name in names}
    found = call(
        "attention_gradient", [*inputs, dy], [*reals.values()], settings, can_add=[1, 2, 3]
    )
    return (_Inputs(*[None] * len(inputs))._replace(**dict(zip(reals, found, strict=True))),)


_attend.defvjp(lambda settings, inputs: (_attend(settings, inputs), inputs), _backward)
