"""Mixture of multi-head attention: shared keys and values, and a query and output per expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config import AttentionConfig
from sut.kernels import Live
from sut.model.dropout import Key, dropout, row_keys, split
from sut.model.experts import ExpertLinear
from sut.model.relative import relative_scores
from sut.model.router import Router, Routing


class Memory(NamedTuple):
    """What a sequence offers to attention."""

    keys: Float[Array, "batch positions heads head_dim"]
    values: Float[Array, "batch positions heads head_dim"]
    mask: Bool[Array, "batch positions"]


class _Queries(NamedTuple):
    vectors: Float[Array, "groups rows k heads head_dim"]
    position: Int[Array, "groups rows"]
    dropout_keys: Key


class Attention(nnx.Module):
    """Self-attention adds a relative-position term. Cross-attention (`relative=False`) does not."""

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
    def remember(self, x: Float[Array, "batch positions width"], live: Live) -> Memory:
        """The keys and values of the live tokens of `x`."""
        keys, values = live.map(lambda x: (self.key(x), self.value(x)), x)
        return Memory(self._split_heads(keys), self._split_heads(values), live.mask)

    @jax.named_scope("attention")
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        memory: Memory,
        live: Live,
        key: Key = None,
        start: Int[Array, ""] | int = 0,
    ) -> tuple[Float[Array, "batch length width"], Routing]:
        """`start` is the position of the first token of `x`."""
        router_key, dropout_key = split(key, 2)
        routing = self.router(x, live, router_key)
        vectors = live.map_experts(
            lambda query, x: query(x),
            [self.query.weights],
            routing.chosen,
            x[:, :, None].astype(self.dtype),
            summed=False,
        )
        position = jnp.broadcast_to(start + jnp.arange(x.shape[1])[None], x.shape[:2])
        keys = row_keys(dropout_key, self.dropout, x.shape[:2])
        queries = _Queries(self._split_heads(vectors), position, keys)
        attended = live.map_sequences(self._attend, queries, memory)
        mixed = live.map_experts(
            lambda out, attended, gate: out(attended, gate),
            [self.out.weights],
            routing.chosen,
            attended,
            routing.gates,
            summed=True,
        )
        return mixed, routing

    def _attend(self, queries: _Queries, memory: Memory) -> Float[Array, "groups rows k inner"]:
        """Axes: group, query position i, expert slot k, head, head dimension, key position j."""
        q = queries.vectors * self.config.head_dim**-0.5
        positions = memory.mask.shape[1]
        scores = jnp.einsum("gikhd,gjhd->ghikj", q, memory.keys, preferred_element_type=float)
        if self.relative is not None:
            scores += relative_scores(
                q, self.relative[...].astype(q.dtype), queries.position, positions
            )
        visible = memory.mask[:, None]
        if self.causal:
            visible &= jnp.arange(positions)[None, None] <= queries.position[..., None]
        weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], scores, -1e30))
        if queries.dropout_keys is not None:
            by_query = weights.swapaxes(1, 2)
            weights = dropout(by_query, self.dropout, queries.dropout_keys).swapaxes(1, 2)
        attended = jnp.einsum("ghikj,gjhd->gikhd", weights.astype(q.dtype), memory.values)
        return attended.reshape(*q.shape[:3], -1)

    def _split_heads(self, x: Float[Array, "... inner"]) -> Float[Array, "... heads head_dim"]:
        return x.reshape(*x.shape[:-1], self.config.heads, self.config.head_dim)
