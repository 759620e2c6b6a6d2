"""Which keys each query can see, and so which blocks of attention need any work."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from sut.kernels.attended import Attended, Start


class Spans(NamedTuple):
    """A query sees the real keys from `first` to `last`. One that sees none has `last < first`."""

    first: Int[Array, " batch *queries"]
    last: Int[Array, " batch *queries"]

    @property
    def nonempty(self) -> Bool[Array, " batch *queries"]:
        return self.first <= self.last


def visible_spans(
    live: Bool[Array, "batch length"],
    attended: Attended,
    start: Start,
    causal: bool,
    window: int | None,
) -> Spans:
    """A causal mask, a window and a document each leave one run of keys. Dead queries get none."""
    size = attended.mask.shape[1]
    place, position = jnp.arange(size)[None], start + jnp.arange(live.shape[1])[None]

    def next_marked(marks: Bool[Array, "batch positions"], at: Array) -> Array:
        return _pick(jax.lax.cummin(jnp.where(marks, place, size), 1, reverse=True), at)

    def last_marked(marks: Bool[Array, "batch positions"], at: Array) -> Array:
        return _pick(jax.lax.cummax(jnp.where(marks, place, -1), 1), at)

    first, last = jnp.zeros_like(position), jnp.full_like(position, size - 1)
    if window is not None:
        first, last = position - window, position + window
    if causal:
        last = position
    if attended.documents is not None:
        opens = jnp.diff(attended.documents, axis=1, prepend=attended.documents[:, :1]) != 0
        first = jnp.maximum(first, last_marked(opens, position))
        last = jnp.minimum(last, next_marked(jnp.roll(opens, -1, axis=1), position))
    first = jnp.maximum(first, next_marked(attended.mask, first))
    last = jnp.minimum(last, last_marked(attended.mask, last))
    sees = live & (first <= last)
    return Spans(jnp.where(sees, first, size), jnp.where(sees, last, -1))


def needed_blocks(
    spans: Spans, positions: int, query_block: int, key_block: int
) -> Bool[Array, "batch query_blocks key_blocks"]:
    first = in_blocks(spans.first, query_block, positions).min(2, keepdims=True)
    last = in_blocks(spans.last, query_block, -1).max(2, keepdims=True)
    starts = jnp.arange(0, positions, key_block)[None, None]
    return (first < starts + key_block) & (starts <= last)


def visiting_order(
    needed: Bool[Array, "*lists blocks"],
) -> tuple[Int[Array, "*lists blocks"], Bool[Array, "*lists blocks"]]:
    """The needed blocks, and which turns are real. The others stay at the last needed one."""
    turn = jax.lax.broadcasted_iota(int, needed.shape, needed.ndim - 1)
    count = needed.sum(-1, keepdims=True)
    order = jnp.argsort(~needed, axis=-1, stable=True)
    return jnp.take_along_axis(order, turn.clip(max=count - 1).clip(0), -1), turn < count


def in_blocks(
    x: Shaped[Array, "batch length *rest"], size: int, fill: int = 0
) -> Shaped[Array, "batch blocks size *rest"]:
    spare = [(0, 0), (0, -x.shape[1] % size), *[(0, 0)] * (x.ndim - 2)]
    return jnp.pad(x, spare, constant_values=fill).reshape(len(x), -1, size, *x.shape[2:])


def _pick(x: Int[Array, "batch positions"], at: Int[Array, "#batch length"]) -> Array:
    return jnp.take_along_axis(x, at.clip(0, x.shape[1] - 1), axis=1)
