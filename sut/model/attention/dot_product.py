"""Scaled dot-product attention: `softmax(q · k / √D + the term for positions) v`."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from sut.config import AttentionConfig
from sut.kernels.hashing import Seeds
from sut.model.attention import patterns
from sut.model.attention.key_values import KeyValues, KeyValueSlice
from sut.model.attention.normalisers import NORMALISERS
from sut.model.attention.patterns import Layer
from sut.model.attention.positions import PositionScheme
from sut.model.attention.relative import relative_scores
from sut.model.dropout import dropout

Queries = Float[Array, "groups rows k heads head_dim"]
Position = Int[Array, "groups rows"]
Features = Float[Array, "groups rows features"] | None  # For a scheme that weighs keys itself.
Documents = Int[Array, "groups rows"] | None


class DotProduct(NamedTuple):
    config: AttentionConfig
    causal: bool
    dropout: float
    positions: PositionScheme | None  # Cross-attention has none, and no pattern.
    relative: Float[Array, "heads head_dim offsets"] | None
    layer: Layer
    row_length: int | None = None  # Given where keys come in slices, for the same dropout as whole.

    def __call__(
        self,
        queries: Queries,
        read: KeyValues | KeyValueSlice,
        position: Position,
        seeds: Seeds | None,
        features: Features = None,
        documents: Documents = None,
    ) -> Queries:
        """Axes: group, query position i, expert slot k, head, head dimension, key position j."""
        q = queries * self.config.head_dim**-0.5
        keys = _with_places(read)
        k, v = (jnp.repeat(x, q.shape[3] // x.shape[2], axis=2) for x in keys.memory[:2])
        scores = jnp.einsum("gikhd,gjhd->ghikj", q, k, preferred_element_type=float)
        if self.relative is not None:
            places = read.mask.shape[1] if isinstance(read, KeyValues) else read.places
            scores += relative_scores(q, self.relative.astype(q.dtype), position, places)
        i, j = position[:, None, :, None], keys.places[:, None, None]
        if self.positions and (bias := self.positions.bias(i, j)) is not None:
            scores += bias[:, :, :, None]
        visible = self._visible(keys, position)[:, :, :, None]
        if documents is not None and keys.memory.documents is not None:
            visible &= (documents[..., None] == keys.memory.documents[:, None])[:, None, :, None]
        if self.positions and self.positions.defines("weigh"):
            weights = self.positions.weigh(scores, visible, (j - i)[:, :, :, None], features)
            weights = self.positions.checked("weigh", weights, scores)
        else:
            weights = NORMALISERS[self.config.normaliser](jnp.where(visible, scores, -1e30))
        if self.config.max_tokens:  # A user's own mask may leave a token nothing to see.
            weights = jnp.where(visible, weights, 0)
        if seeds is not None:
            by_query, counter = weights.swapaxes(1, 2), self._counter(q, keys)
            weights = dropout(by_query, self.dropout, seeds, counter).swapaxes(1, 2)
        return jnp.einsum("ghikj,gjhd->gikhd", weights.astype(q.dtype), v)

    @property
    def pattern(self) -> str:
        return "dense" if self.positions is None else self.config.pattern

    def _counter(self, q: Queries, keys: KeyValueSlice) -> Int[Array, "groups 1 heads k j"] | None:
        if self.row_length is None:
            return None
        k, heads = q.shape[2:4]
        slot = jnp.arange(heads * k).reshape(1, 1, heads, k, 1)
        return slot * self.row_length + keys.places[:, None, None, None]

    def _visible(
        self, keys: KeyValueSlice, position: Position
    ) -> Bool[Array, " groups #heads #rows positions"]:
        real, i, j = keys.memory.mask[:, None, None], position[..., None], keys.places[:, None]
        if self.pattern == "dense":
            return real & (j <= i)[:, None] if self.causal else real
        masks = patterns.masks(self.config, i, j, keys.length[:, None, None], self.causal)
        layer = self.layer if keys.layer is None else keys.layer[:, None, None]
        return real & patterns.by_head(self.config, masks, layer).swapaxes(0, 1)


def _with_places(read: KeyValues | KeyValueSlice) -> KeyValueSlice:
    if isinstance(read, KeyValueSlice):
        return read
    return KeyValueSlice(read, jnp.arange(read.mask.shape[1])[None], read.mask.sum(1))
