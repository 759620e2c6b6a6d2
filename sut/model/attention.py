"""Mixture of multi-head attention: shared keys and values, and a query and output per expert."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.config import AttentionConfig
from sut.kernels import Experts, Live, Pairs
from sut.model.dropout import Key, dropout, row_keys, split
from sut.model.experts import ExpertLinear, dense
from sut.model.relative import relative_scores
from sut.model.router import Router, Routing


class Memory(NamedTuple):
    """What a sequence offers to attention."""

    keys: Float[Array, "batch positions heads head_dim"]
    values: Float[Array, "batch positions heads head_dim"]
    mask: Bool[Array, "batch positions"]


class Lookup(NamedTuple):
    """A memory that is fetched only for live tokens, as `fetch(their sequences' addresses)`."""

    addresses: PyTree
    fetch: Callable[[Any], Memory]


Queries = Float[Array, "groups rows k heads head_dim"]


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
    ) -> tuple[Float[Array, "batch length width"], Routing]:
        """`start` is the position of the first token of `x`."""
        router_key, dropout_key = split(key, 2)
        routing = self.router(x, live, router_key)
        shared = Pairs(x[:, :, None].astype(self.dtype))
        queries = live.map_experts(Experts([self.query.weights]), routing.chosen, shared)

        position = jnp.broadcast_to(start + jnp.arange(x.shape[1])[None], x.shape[:2])
        lookup = memory if isinstance(memory, Lookup) else Lookup(memory, lambda memory: memory)
        attended = live.update_by_sequence(
            lambda queries, own, address: self._attend(queries, lookup.fetch(address), *own),
            self._split_heads(queries),
            (position, row_keys(dropout_key, self.dropout, x.shape[:2])),
            lookup.addresses,
        )
        gated = Pairs(attended.reshape(queries.shape), routing.gates)
        return live.map_experts(Experts([self.out.weights]), routing.chosen, gated), routing

    def _attend(
        self, queries: Queries, memory: Memory, position: Int[Array, "groups rows"], keys: Key
    ) -> Queries:
        """Axes: group, query position i, expert slot k, head, head dimension, key position j."""
        q = queries * self.config.head_dim**-0.5
        positions = memory.mask.shape[1]
        scores = jnp.einsum("gikhd,gjhd->ghikj", q, memory.keys, preferred_element_type=float)
        if self.relative is not None:
            scores += relative_scores(q, self.relative[...].astype(q.dtype), position, positions)
        visible = memory.mask[:, None]
        if self.causal:
            visible &= jnp.arange(positions)[None, None] <= position[..., None]
        weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], scores, -1e30))
        if keys is not None:
            by_query = weights.swapaxes(1, 2)
            weights = dropout(by_query, self.dropout, keys).swapaxes(1, 2)
        return jnp.einsum("ghikj,gjhd->gikhd", weights.astype(q.dtype), memory.values)

    def _split_heads(self, x: Float[Array, "... inner"]) -> Float[Array, "... heads head_dim"]:
        return x.reshape(*x.shape[:-1], self.config.heads, self.config.head_dim)
