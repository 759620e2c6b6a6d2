"""Mixture of multi-head attention: shared keys and values, and a query and output per expert."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config import AttentionConfig
from sut.kernels import Experts, Live, Pairs
from sut.model import banded, patterns
from sut.model.dropout import Key, dropout, row_keys, split
from sut.model.experts import ExpertLinear, dense
from sut.model.memory import Excerpt, Lookup, Memory
from sut.model.normalisers import NORMALISERS
from sut.model.patterns import Layer
from sut.model.relative import relative_scores
from sut.model.router import Router, Routing

Queries = Float[Array, "groups rows k heads head_dim"]
Position = Int[Array, "groups rows"]


class Attention(nnx.Module):
    """Cross-attention (`relative=False`) has no relative-position term and no pattern."""

    def __init__(
        self,
        width: int,
        config: AttentionConfig,
        *,
        relative: bool = True,
        causal: bool = False,
        dropout: float = 0.0,
        dtype: str = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.causal = causal
        self.dropout = dropout
        self.dtype = dtype
        inner = config.heads * config.head_dim
        self.router = Router(width, config, dropout=dropout, rngs=rngs)
        self.key = nnx.Linear(width, inner, use_bias=False, dtype=dtype, rngs=rngs)
        self.value = nnx.Linear(width, inner, use_bias=False, dtype=dtype, rngs=rngs)
        self.query = ExpertLinear(config.experts, width, inner, use_bias=False, rngs=rngs)
        self.out = ExpertLinear(config.experts, inner, width, use_bias=False, rngs=rngs)
        table = (config.heads, config.head_dim, 2 * config.window + 1)
        self.relative = nnx.Param(jax.random.normal(rngs.params(), table)) if relative else None

    @jax.named_scope("keys_and_values")
    def remember(
        self, x: Float[Array, "batch positions width"], live: Live, old: Memory | None = None
    ) -> Memory:
        """The keys and values of the live tokens of `x`. Other tokens keep their `old` ones."""
        old = old or self.empty_memory(live.mask)
        new = [self._split_heads(dense(layer, x, live)) for layer in (self.key, self.value)]
        keys, values = live.update(
            lambda _, *new: [x.astype(self.dtype) for x in new], [*old[:2]], *new
        )
        return Memory(keys, values, old.mask)

    def empty_memory(self, mask: Bool[Array, "batch positions"]) -> Memory:
        zeros = jnp.zeros((*mask.shape, self.config.heads, self.config.head_dim), self.dtype)
        return Memory(zeros, zeros, mask)

    @jax.named_scope("attention")
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        memory: Memory | Lookup,
        live: Live,
        key: Key = None,
        start: Int[Array, ""] | int = 0,
        layer: Layer = 0,
    ) -> tuple[Float[Array, "batch length width"], Routing]:
        """`start` is the position of the first token of `x`. `layer` picks a pattern's mask."""
        router_key, dropout_key = split(key, 2)
        routing = self.router(x, live, router_key)
        shared = Pairs(x[:, :, None].astype(self.dtype))
        queries = live.map_experts(Experts([self.query.weights]), routing.chosen, shared)

        position = jnp.broadcast_to(start + jnp.arange(x.shape[1])[None], x.shape[:2])
        lookup = memory if isinstance(memory, Lookup) else Lookup(memory, lambda memory: memory)
        own = (position, row_keys(dropout_key, self.dropout, x.shape[:2]))

        def attend(queries: Queries, own: tuple[Position, Key], address: Any) -> Queries:
            return self._attend(queries, lookup.fetch(address), *own, layer)

        inputs = (attend, self._split_heads(queries), own, lookup.addresses)
        reach = None if self.relative is None else self.config.reach
        whole = isinstance(memory, Memory) and memory.mask.shape == live.mask.shape
        if reach and whole and banded.saves_work(reach, x.shape[1]):
            star = self.config.pattern == "star" and not self.causal
            attended = banded.attend_in_blocks(
                *inputs, live, reach=reach, causal=self.causal, star=star
            )
        else:
            attended = live.update_by_sequence(*inputs)
        gated = Pairs(attended.reshape(queries.shape), routing.gates)
        return live.map_experts(Experts([self.out.weights]), routing.chosen, gated), routing

    def _attend(
        self, queries: Queries, read: Memory | Excerpt, position: Position, keys: Key, layer: Layer
    ) -> Queries:
        """Axes: group, query position i, expert slot k, head, head dimension, key position j."""
        q = queries * self.config.head_dim**-0.5
        memory, places = read[:2] if isinstance(read, Excerpt) else (read, read.mask.shape[1])
        scores = jnp.einsum("gikhd,gjhd->ghikj", q, memory.keys, preferred_element_type=float)
        if self.relative is not None:
            scores += relative_scores(q, self.relative[...].astype(q.dtype), position, places)
        visible = self._visible(read, position, layer)[:, :, :, None]
        weights = NORMALISERS[self.config.normaliser](jnp.where(visible, scores, -1e30))
        if self.config.most_tokens:  # A user's own mask may leave a token nothing to see.
            weights = jnp.where(visible, weights, 0)
        if keys is not None:
            by_query = weights.swapaxes(1, 2)
            weights = dropout(by_query, self.dropout, keys).swapaxes(1, 2)
        return jnp.einsum("ghikj,gjhd->gikhd", weights.astype(q.dtype), memory.values)

    def _visible(
        self, read: Memory | Excerpt, position: Position, layer: Layer
    ) -> Bool[Array, " groups #heads #rows positions"]:
        if isinstance(read, Memory):
            read = Excerpt(read, jnp.arange(read.mask.shape[1])[None], read.mask.sum(1))
        real, i, j = read.memory.mask[:, None, None], position[..., None], read.places[:, None]
        if self.relative is None or self.config.pattern == "dense":
            return real & (j <= i)[:, None] if self.causal else real
        masks = patterns.masks(self.config, i, j, read.length[:, None, None], self.causal)
        return real & patterns.by_head(self.config, masks, layer).swapaxes(0, 1)

    def _split_heads(self, x: Float[Array, "... inner"]) -> Float[Array, "... heads head_dim"]:
        return x.reshape(*x.shape[:-1], self.config.heads, self.config.head_dim)
