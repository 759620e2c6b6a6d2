"""The relative-position term of self-attention: `q · relative[h, :, clip(j − i, −W, W) + W]`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sut.kernels.relative import ByPosition, Position, pick, spread


def relative_scores(
    q: Float[Array, "groups rows k heads head_dim"],
    table: Float[Array, "heads head_dim offsets"],
    position: Position,
    positions: int | Int[Array, "groups positions"],
) -> ByPosition:
    """For queries at `position`, the term for keys at `positions`, or, given a count, below it."""
    window = table.shape[2] // 2
    if not isinstance(positions, int):
        offset = (positions[:, None] - position[..., None])[:, None, :, None]
        by_offset = jnp.einsum("gikhd,hdr->ghikr", q, table)
        return pick(by_offset, offset, window)
    by_offset = jnp.einsum("gikhd,hdr->ghikr", q, within_reach(table, positions))
    return spread(by_offset.shape[-1] // 2, positions, by_offset, position)


def within_reach(
    table: Float[Array, "heads head_dim offsets"], positions: int
) -> Float[Array, "heads head_dim reachable"]:
    """Offsets past the sequence's length never occur."""
    window = table.shape[2] // 2
    reach = min(window, positions - 1)
    return table[..., window - reach : window + reach + 1]
