"""What every attention kernel computes, in plain JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from sut.kernels.arrays import keep_rows
from sut.kernels.attended import Attended, AttentionOptions, Queries
from sut.kernels.hashing import survives
from sut.kernels.nearest_match import nearest_match
from sut.kernels.relative import pick
from sut.kernels.spans import visible_spans


def attend(
    live: Bool[Array, "batch length"],
    queries: Queries,
    attended: Attended,
    options: AttentionOptions,
) -> Queries:
    """It holds every score at once. Dead tokens get zeros."""
    start, causal, window, dropout, seeds = options
    (_, length, k, heads, head_dim), positions = queries.shape, attended.mask.shape[1]
    place = jnp.arange(positions).reshape(1, 1, 1, 1, positions)
    offset = place - (start + jnp.arange(length)[None]).reshape(-1, 1, length, 1, 1)
    first, last = (
        x[:, None, :, None, None] for x in visible_spans(live, attended, start, causal, window)
    )
    visible = (first <= place) & (place <= last) & attended.mask[:, None, None, None]
    keys, values = (
        jnp.repeat(x, heads // x.shape[2], axis=2)
        for x in keep_rows(attended.mask, _out_of_cache(attended))
    )
    q = keep_rows(live, queries).astype(float) * head_dim**-0.5
    scores = jnp.einsum("bikhd,bjhd->bhikj", q, keys)
    if (table := attended.relative) is not None:
        scores += pick(jnp.einsum("bikhd,hdr->bhikr", q, table), offset, table.shape[2] // 2)
    if attended.directions is None:
        weights = jnp.where(visible, jax.nn.softmax(jnp.where(visible, scores, -1e30)), 0)
    else:
        right, left = keep_rows(live, attended.directions).transpose(2, 0, 3, 1)[..., None, None]
        scores += jnp.where(offset > 0, right, left)
        weights = nearest_match(scores, visible & (offset != 0), offset)
    if seeds is not None:
        counter = jnp.arange(heads * k * positions).reshape(1, heads, 1, k, positions)
        kept = survives(seeds[:, None, :, None, None], counter, dropout)
        weights = jnp.where(kept, weights / (1 - dropout), 0)
    return keep_rows(live, jnp.einsum("bhikj,bjhd->bikhd", weights, values)).astype(queries.dtype)


def _out_of_cache(attended: Attended) -> list[Float[Array, "batch positions kv_heads head_dim"]]:
    """Each sequence's keys and values."""
    entries = attended.entries
    return [(x if entries is None else x[entries]).astype(float) for x in attended[:2]]
