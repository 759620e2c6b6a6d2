"""Attention in plain XLA, one block of scores at a time, as in FlashAttention (Dao et al., 2022).

Each row lists the pairs of a query block and a key block that it needs, and one loop takes a pair
from every row in each turn. The backward pass makes each block of scores again.

Axes: row b, query i, expert slot k, key head n, query head g among those of n, feature d, key j.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels.arrays import keep_rows
from sut.kernels.attended import Attended, AttentionOptions, Queries
from sut.kernels.hashing import Seeds, survives
from sut.kernels.relative import spread
from sut.kernels.spans import Spans, in_blocks, needed_blocks, visible_spans, visiting_order

Table = Float[Array, "heads head_dim offsets"]
_Scores = Float[Array, "b n g i k j"]
_Index = Int[Array, " batch"]
_HIDDEN = -1e30


class _Settings(NamedTuple):
    dropout: float
    positions: int


class _Queries(NamedTuple):
    """With the axes batch, block and query first. One block has lost the second."""

    q: Float[Array, "*queries k n g d"]
    position: Int[Array, "*queries"]
    spans: Spans
    seeds: Seeds | None


class _Keys(NamedTuple):
    keys: Float[Array, "*keys n d"]
    values: Float[Array, "*keys n d"]
    mask: Bool[Array, "*keys"]


class _Plan(NamedTuple):
    query_block: Int[Array, "batch turns"]
    key_block: Int[Array, "batch turns"]
    is_real: Bool[Array, "batch turns"]  # A row with a shorter list idles.

    def run(self, turn: Any, state: PyTree) -> Any:
        """`state = turn(query blocks, key blocks, which are real, state)`, while a row has work."""
        turns = self.is_real.sum(1).max()
        return jax.lax.fori_loop(0, turns, lambda t, y: turn(*(x[:, t] for x in self), y), state)


def attend(
    live: Bool[Array, "batch length"],
    queries: Queries,
    attended: Attended,
    options: AttentionOptions,
    block: int,
) -> Queries:
    """Softmax attention to keys that are not in a cache. Dead tokens get zeros."""
    start, causal, window, dropout, seeds = options
    attended.check(queries.shape, live.shape)
    batch, length, k, _, head_dim = queries.shape
    positions, kv_heads = attended.keys.shape[1:3]
    query_block, key_block = min(block, length), min(block, positions)
    spans = visible_spans(live, attended, start, causal, window)
    # Live queries come first, so that halted ones leave whole blocks empty.
    order = jnp.argsort(~spans.nonempty, axis=1, stable=True)
    back = jnp.argsort(order, axis=1)
    q = keep_rows(spans.nonempty, queries) * head_dim**-0.5
    q = _permute(q.reshape(batch, length, k, kv_heads, -1, head_dim), order, back)
    spans, seeds = _take((spans, seeds), order)

    needed = needed_blocks(spans, positions, query_block, key_block)
    pair, is_real = visiting_order(needed.reshape(batch, -1))
    plan = _Plan(*jnp.divmod(pair, needed.shape[2]), is_real)
    cut = partial(in_blocks, size=query_block)
    spans = Spans(cut(spans.first), cut(spans.last, fill=-1))
    query_blocks = _Queries(cut(q), cut(start + order), spans, jax.tree.map(cut, seeds))
    keys, values = keep_rows(attended.mask, attended[:2])
    key_blocks = _Keys(*(in_blocks(x, key_block) for x in (keys, values, attended.mask)))
    y = _attend(_Settings(dropout, positions), plan, query_blocks, key_blocks, attended.relative)
    return _permute(y.reshape(batch, -1, *queries.shape[2:])[:, :length], back, order)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    settings: _Settings, plan: _Plan, queries: _Queries, keys: _Keys, table: Table | None
) -> Float[Array, "b blocks i k n g d"]:
    return _forward(settings, plan, queries, keys, table)[0]


def _forward(
    settings: _Settings, plan: _Plan, queries: _Queries, keys: _Keys, table: Table | None
) -> tuple[Float[Array, "b blocks i k n g d"], PyTree]:
    """Each query keeps its highest score so far, and the sums of its weights and of its values."""

    def turn(i: _Index, j: _Index, is_real: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        own, other, (old_top, total, y) = _take(queries, i), _take(keys, j), _take(state, i)
        scores, visible = _scores(own, other, table, j, is_real)
        top = jnp.maximum(old_top, jnp.where(visible, scores, _HIDDEN).max(-1))
        weights, shrink = jnp.where(visible, jnp.exp(scores - top[..., None]), 0), old_top - top
        total = jnp.exp(shrink) * total + weights.sum(-1)
        kept = _dropped(weights, settings, own.seeds, j).astype(own.q.dtype)
        y = jnp.exp(shrink)[..., None] * y + _product("bngikj,bjnd->bngikd", kept, other.values)
        return jax.tree.map(lambda x, new: _at(x, i).set(new), state, (top, total, y))

    b, blocks, i, k, n, g, d = queries.q.shape
    shape = (b, blocks, n, g, i, k)
    state = jnp.full(shape, _HIDDEN, float), jnp.zeros(shape), jnp.zeros((*shape, d))
    top, total, y = plan.run(turn, state)
    total = jnp.where(total == 0, 1, total)
    y = jnp.einsum("btngikd->btikngd", y / total[..., None]).astype(queries.q.dtype)
    # `jax.checkpoint` redoes a while loop whatever its policy, but can keep a result with a name.
    y, log_total = (checkpoint_name(x, "attention") for x in (y, top + jnp.log(total)))
    return y, (plan, queries, keys, table, y, log_total)


def _backward(
    settings: _Settings, saved: PyTree, dy: Float[Array, "b blocks i k n g d"]
) -> tuple[None, _Queries, _Keys, Table | None]:
    plan, queries, keys, table, y, log_total = saved
    dy, dtype = keep_rows(queries.spans.nonempty, dy), queries.q.dtype
    # The mean, under a query's weights, of their gradients.
    mean = jnp.einsum("btikng->btngik", (dy.astype(float) * y.astype(float)).sum(-1))

    def turn(i: _Index, j: _Index, is_real: Array, sums: tuple[Any, ...]) -> tuple[Any, ...]:
        own, other = _take(queries, i), _take(keys, j)
        own_dy, own_log_total, own_mean = _take((dy, log_total, mean), i)
        scores, visible = _scores(own, other, table, j, is_real)
        weights = jnp.where(visible, jnp.exp(scores - own_log_total[..., None]), 0)
        drop = partial(_dropped, settings=settings, seeds=own.seeds, j=j)
        d_weights = drop(_product("bikngd,bjnd->bngikj", own_dy, other.values))
        d_scores = (weights * (d_weights - own_mean[..., None])).astype(dtype)
        dq = _product("bngikj,bjnd->bikngd", d_scores, other.keys)
        dk = _product("bngikj,bikngd->bjnd", d_scores, own.q)
        dv = _product("bngikj,bikngd->bjnd", drop(weights).astype(dtype), own_dy)
        d_table = sums[3]
        if table is not None:
            term = partial(_relative_term, position=own.position, j=j, size=scores.shape[-1])
            more_dq, more_table = jax.vjp(term, own.q, table)[1](d_scores)
            dq, d_table = dq + more_dq, d_table + more_table
        return _at(sums[0], i).add(dq), _at(sums[1], j).add(dk), _at(sums[2], j).add(dv), d_table

    reals = (queries.q, keys.keys, keys.values, table)
    sums = plan.run(turn, jax.tree.map(lambda x: jnp.zeros(x.shape), reals))
    dq, dk, dv, d_table = jax.tree.map(lambda x, like: x.astype(like.dtype), sums, reals)
    none: Any = None
    return None, _Queries(dq, none, none, none), _Keys(dk, dv, none), d_table


_attend.defvjp(_forward, _backward)


def _scores(
    own: _Queries, other: _Keys, table: Table | None, j: _Index, is_real: Bool[Array, " batch"]
) -> tuple[_Scores, Bool[Array, "b 1 1 i 1 j"]]:
    size = other.mask.shape[1]
    scores = _product("bikngd,bjnd->bngikj", own.q, other.keys)
    if table is not None:
        scores += _relative_term(own.q, table, own.position, j, size)
    place, (first, last) = _places(j, size)[:, None], own.spans
    visible = (first[..., None] <= place) & (place <= last[..., None])
    visible &= other.mask[:, None] & is_real[:, None, None]
    return scores, visible[:, None, None, :, None]


def _relative_term(
    q: Float[Array, "b i k n g d"], table: Table, position: Int[Array, "b i"], j: _Index, size: int
) -> _Scores:
    b, i, k, n, g, d = q.shape
    by_offset = jnp.einsum("bikhd,hdr->bhikr", q.reshape(b, i, k, -1, d), table.astype(q.dtype))
    term = spread(table.shape[2] // 2, size, by_offset, position - size * j[:, None])
    return term.reshape(b, n, g, i, k, size)


def _dropped(x: _Scores, settings: _Settings, seeds: Seeds | None, j: _Index) -> _Scores:
    """A query's counter runs over its heads, its slots and all keys, as on the plain route."""
    if seeds is None:
        return x
    _, n, g, _, k, size = x.shape
    slot = jnp.arange(n * g * k).reshape(1, n, g, 1, k, 1)
    counter = slot * settings.positions + _places(j, size)[:, None, None, None, None]
    kept = survives(seeds[:, None, None, :, None, None], counter, settings.dropout)
    return jnp.where(kept, x * (1 / (1 - settings.dropout)), 0)


def _places(j: _Index, size: int) -> Int[Array, "batch keys"]:
    return size * j[:, None] + jnp.arange(size)[None]


def _product(subscripts: str, x: Array, y: Array) -> Array:
    return jnp.einsum(subscripts, x, y, preferred_element_type=float)


def _take(arrays: PyTree, index: Int[Array, " batch *places"]) -> Any:
    """Each row's own places along the second axis."""
    return jax.tree.map(lambda x: jax.vmap(lambda row, at: row[at])(x, index), arrays)


def _at(x: Array, index: _Index) -> Any:
    return x.at[jnp.arange(len(x)), index]


@jax.custom_vjp
def _permute(x: Array, order: Int[Array, "batch length"], back: Int[Array, "batch length"]) -> Any:
    """With the inverse at hand, the gradient is a gather too, and not a scatter."""
    return _take(x, order)


_permute.defvjp(
    lambda x, order, back: (_take(x, order), back), lambda back, dy: (_take(dy, back), None, None)
)
