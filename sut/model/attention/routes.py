"""The ways to run dot-product attention on live tokens. They all give the same result."""

from functools import partial
from typing import Any

import jax.numpy as jnp

from sut.kernels import Live
from sut.kernels.attended import Attended, AttentionOptions, Start
from sut.kernels.hashing import Seeds
from sut.model.attention import banded
from sut.model.attention.dot_product import Documents, DotProduct, Features, Position, Queries
from sut.model.attention.key_values import CacheView, KeyValues
from sut.model.attention.relative import within_reach

Memory = KeyValues | CacheView
_OfTokens = tuple[Position, Seeds | None, Features, Documents]


def attend(
    product: DotProduct,
    q: Queries,
    memory: Memory,
    live: Live,
    seeds: Seeds | None,
    start: Start,
    features: Features = None,
) -> Queries:
    """By the back end's own kernel if it has one for this kind of attention, else by sequence."""
    attended = memory.in_cache if isinstance(memory, CacheView) else Attended(**memory._asdict())
    if attended is not None and _is_fusable(product):
        queries, attended, options = _for_kernel(product, q, attended, live, features)
        place = memory.start if isinstance(memory, CacheView) else start
        options = options._replace(start=place, seeds=seeds)
        if live.fuses_attention(queries, attended, options):
            return live.attend(queries, attended, options).astype(q.dtype)
    position, documents = positions_from(start, live), None
    if isinstance(memory, KeyValues) and memory.documents is not None:
        documents = jnp.take_along_axis(memory.documents, position, axis=1)
    return _by_sequence(product, q, memory, live, (position, seeds, features, documents))


def positions_from(start: Start, live: Live) -> Position:
    return jnp.broadcast_to(start + jnp.arange(live.mask.shape[1])[None], live.mask.shape)


def _is_fusable(product: DotProduct) -> bool:
    is_usual = product.config.normaliser == "softmax" and product.pattern in ("dense", "local")
    return is_usual and (product.positions is None or product.positions.is_fusable)


def _for_kernel(
    product: DotProduct, q: Queries, attended: Attended, live: Live, features: Features
) -> tuple[Queries, Attended, AttentionOptions]:
    if product.positions:
        q, attended = product.positions.for_kernel(q, attended, live, features)
    positions, width = attended.mask.shape[1], product.config.pattern_width
    if product.relative is not None:
        attended = attended._replace(relative=within_reach(product.relative, positions))
    window = width if product.pattern == "local" and width < positions - 1 else None
    return q, attended, AttentionOptions(0, product.causal, window, product.dropout)


def _by_sequence(
    product: DotProduct, q: Queries, memory: Memory, live: Live, tokens: _OfTokens
) -> Queries:
    view = memory if isinstance(memory, CacheView) else CacheView(memory, lambda memory: memory)

    def attend(product: DotProduct, q: Queries, own: _OfTokens, address: Any) -> Queries:
        return product(q, view.fetch(address), *own)

    inputs = (q, tokens, view.addresses)
    reach, causal = product.positions and product.config.reach, product.causal
    whole = isinstance(memory, KeyValues) and memory.mask.shape == live.mask.shape
    if reach and whole and banded.saves_work(reach, q.shape[1]):
        star = product.pattern == "star" and not causal
        in_band = partial(attend, product._replace(row_length=q.shape[1]))
        return banded.attend_in_blocks(
            in_band, *inputs, live, reach=reach, causal=causal, star=star
        )
    return live.update_by_sequence(partial(attend, product), *inputs)
