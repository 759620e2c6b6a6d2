"""A pattern's masks as tables, and after how many layers they connect all tokens."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool
from scipy.sparse import csr_array

from sut.config import AttentionConfig
from sut.config.masks import MAX_MASK_TOKENS
from sut.model.attention import patterns

# `[mask, i, j]` says whether token `i` attends to token `j`. Tokens count from 0.
Masks = Bool[np.ndarray, "masks queries keys"]


class Reachability(NamedTuple):
    layers: int | None  # The number of layers after which every token reaches every other.
    unreachable: tuple[int, int] | None  # Or else a token, and one that does not reach it.


def draw_masks(config: AttentionConfig, length: int, causal: bool = False) -> Masks:
    def draw() -> jax.Array:
        place = jnp.arange(length)
        return patterns.masks(config, place[:, None], place[None], jnp.array(length), causal)

    return np.asarray(jax.jit(draw)())


def layer_masks(config: AttentionConfig, masks: Masks) -> Masks:
    """What successive layers see. Split between heads or not, a union links the same tokens."""
    return masks if config.combine == "turns" else masks.max(0, keepdims=True)


def reachability(
    masks: Masks, causal: bool = False, layers: Sequence[int] | None = None
) -> Reachability:
    """Follow information through the layers. Long sequences follow a sample of source tokens.

    `layers` are the numbers of a model's layers. Without them, the masks repeat while they help.
    """
    place = np.arange(masks.shape[1])
    sources = place[:: -(-len(place) // MAX_MASK_TOKENS)]
    reached, needed = place[:, None] == sources, (place[:, None] >= sources) | (not causal)
    links, last_growth = [csr_array(mask) for mask in masks], 0
    for done, layer in enumerate(layers or count(), start=1):
        added = (links[layer % len(links)] @ reached) & ~reached
        reached |= added
        last_growth = done if added.any() else last_growth
        if reached[needed].all():
            return Reachability(done, None)
        if not layers and done - last_growth >= len(links):
            break
    token, source = np.argwhere(needed & ~reached)[0]
    return Reachability(None, (int(token), int(sources[source])))
