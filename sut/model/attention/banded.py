"""Local and star attention in linear time: each block of tokens is given only the keys near it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from sut.kernels import Live
from sut.kernels.arrays import merge_axes, select_rows
from sut.model.attention.key_values import KeyValues, KeyValueSlice

SMALLEST_BLOCK = 16


def saves_work(reach: int, length: int) -> bool:
    return length > _block_size(reach) + 2 * reach


def attend_in_blocks(
    attend: Callable[..., Array],
    queries: Array,
    tokens: PyTree,
    memory: KeyValues,
    live: Live,
    *,
    reach: int,
    causal: bool,
    star: bool,
) -> Array:
    """`live.update_by_sequence(attend, queries, tokens, memory)`, for a limited reach."""
    (batch, length), size = live.mask.shape, _block_size(reach)
    blocks = -(-length // size)
    token = jnp.arange(blocks * size).reshape(blocks, size)
    inputs = jax.tree.map(lambda x: x[:, jnp.minimum(token, length - 1)], (queries, tokens))
    is_live = live.mask.at[:, token].get(mode="fill", fill_value=False)
    nearby = _nearby(memory, token[:, 0], size + reach * (1 if causal else 2), reach, star)
    attended = live.like(merge_axes(is_live, 2)).update_by_sequence(
        attend, *merge_axes((*inputs, nearby), 2)
    )
    attended = attended.reshape(batch, blocks * size, *queries.shape[2:])[:, :length]
    if not star:
        return attended

    # The relay sees the whole sequence.
    last = memory.mask.sum(1, keepdims=True) - 1
    is_live, query, token = jax.tree.map(
        lambda x: x[jnp.arange(batch)[:, None], last], (live.mask, queries, tokens)
    )
    heard = live.like(is_live).update_by_sequence(attend, query, token, memory)
    return select_rows(jnp.arange(length)[None] == last, heard, attended)


def _nearby(memory: KeyValues, starts: Array, slots: int, reach: int, star: bool) -> KeyValueSlice:
    """The keys near each block. They may be more than a token sees, but none comes twice."""
    batch, positions = memory.mask.shape
    slot, length = jnp.arange(slots)[None, None], memory.mask.sum(1)[:, None, None]
    shape = (batch, len(starts), slots)
    places = jnp.broadcast_to(starts[None, :, None] - reach + slot, shape)
    exists: Bool[Array, "batch blocks slots"] = (places >= 0) & (places < positions)
    if star:
        ring, one_more = length - 1, ((0, 0), (0, 0), (0, 1))
        exists = jnp.pad(jnp.broadcast_to(slot < ring, shape), one_more, constant_values=True)
        relay = jnp.broadcast_to(ring, (*shape[:2], 1))
        places = jnp.concatenate([places % jnp.maximum(ring, 1), relay], axis=2)
    row = jnp.arange(batch)[:, None, None]
    near = jax.tree.map(lambda x: x[row, places.clip(0, positions - 1)], memory)
    lengths = jnp.broadcast_to(length[:, 0], shape[:2])
    return KeyValueSlice(near._replace(mask=near.mask & exists), places, lengths)


def _block_size(reach: int) -> int:
    return max(SMALLEST_BLOCK, reach // 2)
