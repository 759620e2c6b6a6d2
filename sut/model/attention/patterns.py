"""Which tokens self-attention may see. A pattern is one or more masks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from sut.config import AttentionConfig
from sut.config.masks import own_masks

Places = Int[Array, "*#links"]
# How many blocks ran before this one. The coda's count back from the end, with −1 the last, so
# that their masks do not depend on the number of steps. In decoding, each row has its own.
Layer = Int[Array, ""] | Int[Array, "batch length"] | int


def masks(
    config: AttentionConfig, i: Places, j: Places, length: Places, causal: bool
) -> Bool[Array, " masks *links"]:
    """Whether the token at `i` attends to the one at `j`, in a sequence of `length` tokens.

    Nothing in a causal pattern depends on `length`, which a decoder cannot know.
    """
    w, last = config.pattern_width, i if causal else length - 1
    match config.pattern:
        case "dense":
            found = [jnp.ones((), bool)]
        case "strided":
            found = [(j - i >= -w // 2) & (j - i <= w // 2), (j - i) % w == 0]
        case "fixed":
            # A short last block has a last token too, or nobody would hear from that block.
            found = [i // w == j // w, (i == j) | (j % w == w - 1) | (j == last)]
        case "star" if not causal:
            found = [(abs(j - i) <= w) | (last - abs(j - i) <= w) | (i == last) | (j == last)]
        case "local" | "star":
            found = [abs(j - i) <= w]
        case "random":
            draw = _hash(_hash(_hash(jnp.uint32(config.pattern_seed), i), j), 0)
            others = jnp.maximum(last, 1).astype(jnp.uint32)
            found = [(i == j) | (draw % others < (w if causal else 2 * w))]
        case _:
            table = jnp.asarray(own_masks(config.pattern))
            found = [mask.at[i, j].get(mode="clip") for mask in table]
    allowed = (j <= i) | (not causal)
    return jnp.stack(jnp.broadcast_arrays(*(mask & allowed for mask in found)))


def by_head(
    config: AttentionConfig, every: Bool[Array, " masks *links"], layer: Places | int
) -> Bool[Array, "#heads *links"]:
    """The mask of each head in this layer, or in the layer of each link."""
    match config.combine:
        case "turns":
            turn = jnp.arange(len(every)).reshape(-1, *[1] * (every.ndim - 1))
            return (
                every & (turn == jax.lax.broadcast_to_rank(layer % len(every), every.ndim))
            ).any(0, keepdims=True)
        case "union":
            return every.any(0, keepdims=True)
        case "heads":
            return every[jnp.arange(config.heads) % len(every)]


def _hash(state: UInt32[Array, "..."], value: Places | int) -> UInt32[Array, "..."]:
    """A link's draw depends on its two ends alone, so no table of all links is ever made."""
    x = state + jnp.asarray(value).astype(jnp.uint32) + 1
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 16)) * jnp.uint32(factor)
    return x ^ (x >> 16)
