"""The ways to run dot-product attention on live tokens. They all give the same result."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from sut.kernels import Live
from sut.kernels.hashing import Seeds
from sut.kernels.interface import Attended
from sut.model.attention import banded
from sut.model.attention.dot_product import Documents, DotProduct, Features, Position, Queries
from sut.model.attention.geometric import Geometric
from sut.model.attention.key_values import CacheView, KeyValues
from sut.model.attention.relative import within_reach

Memory = KeyValues | CacheView
Start = Int[Array, ""] | int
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
    if (fused := _fused(product, q, memory, live, seeds, start, features)) is not None:
        return fused
    position, documents = positions_from(start, live), None
    if isinstance(memory, KeyValues) and memory.documents is not None:
        documents = jnp.take_along_axis(memory.documents, position, axis=1)
    return _by_sequence(product, q, memory, live, (position, seeds, features, documents))


def positions_from(start: Start, live: Live) -> Position:
    return jnp.broadcast_to(start + jnp.arange(live.mask.shape[1])[None], live.mask.shape)


def _fused(
    product: DotProduct,
    q: Queries,
    memory: Memory,
    live: Live,
    seeds: Seeds | None,
    start: Start,
    features: Features,
) -> Queries | None:
    """The back end's own kernel, if it has one for this kind of attention."""
    attended = memory.in_cache if isinstance(memory, CacheView) else Attended(**memory._asdict())
    if attended is None or product.config.normaliser != "softmax":
        return None
    positions, dtype = product.positions, q.dtype
    if type(positions) is Geometric:  # A subclass may weigh keys in another way.
        q, directions = live.map(positions.folded, q, features)
        attended = attended._replace(directions=directions)
    elif positions and any(map(positions.defines, ("bias", "weigh"))):
        return None
    if product.pattern not in ("dense", "local"):
        return None
    width = product.config.pattern_width
    window = width if product.pattern == "local" and width < attended.mask.shape[1] - 1 else None
    if product.relative is not None:
        table = within_reach(product.relative, attended.mask.shape[1])
        attended = attended._replace(relative=table)
    found = live.attend(
        q,
        attended,
        start=start,
        causal=product.causal,
        window=window,
        dropout=product.dropout,
        seeds=seeds,
    )
    return None if found is None else found.astype(dtype)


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
