"""Mixture of multi-head attention: shared keys and values, and a query and output per expert."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from sut.config import AttentionConfig
from sut.kernels import Live
from sut.model.attention.dot_product import DotProduct
from sut.model.attention.key_values import CacheView, KeyValues
from sut.model.attention.patterns import Layer
from sut.model.attention.positions import PositionScheme
from sut.model.attention.routes import Start, attend, positions_from
from sut.model.dropout import Key, row_seeds, split
from sut.model.experts import ExpertLinear, dense
from sut.model.parameters import linear
from sut.model.router import Routing, make_router


class Attention(nnx.Module):
    """Cross-attention (`relative=False`) has no positions and no pattern."""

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
        kv_inner = math.prod(config.kv_shape)
        self.router = make_router(width, config, dropout=dropout, dtype=dtype, rngs=rngs)
        self.key = linear(width, kv_inner, use_bias=False, dtype=dtype, rngs=rngs)
        self.value = linear(width, kv_inner, use_bias=False, dtype=dtype, rngs=rngs)
        self.query = ExpertLinear(config.experts, width, inner, use_bias=False, rngs=rngs)
        self.out = ExpertLinear(config.experts, inner, width, use_bias=False, rngs=rngs)
        scheme = config.part("positions")
        self.positions: PositionScheme | None = scheme(config, rngs=rngs) if relative else None
        self.relative = self.positions and self.positions.relative_table(rngs)
        if self.positions:
            self.positions.attach(width, rngs)

    @jax.named_scope("attention")
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        memory: KeyValues | CacheView,
        live: Live,
        key: Key = None,
        start: Start = 0,
        layer: Layer = 0,
    ) -> tuple[Float[Array, "batch length width"], Routing]:
        """`start` is the position of the first token of `x`. `layer` picks a pattern's mask."""
        router_key, dropout_key = split(key, 2)
        seeds = row_seeds(dropout_key, self.dropout, x.shape[:2])
        chosen, gates, _ = routing = self.router(x, live, router_key)
        # q_e = x W_q^e, for each chosen expert e
        q = self.query(x[:, :, None].astype(self.dtype), chosen, live)
        # a_e = softmax(q_e Kᵀ / √D + the term for positions) V, for each head
        heads = self._rotated(self._split_heads(q), live, start)
        features = self._features(x, live)
        a = attend(self._dot_product(layer), heads, memory, live, seeds, start, features)
        # y = Σ_e g_e · a_e W_o^e
        return self.out(a.reshape(q.shape), chosen, live, gates), routing

    @jax.named_scope("keys_and_values")
    def project_kv(
        self,
        x: Float[Array, "batch positions width"],
        live: Live,
        old: KeyValues | None = None,
        start: Start = 0,
    ) -> KeyValues:
        """The keys and values of the live tokens of `x`. Other tokens keep their `old` ones."""
        old = old or self.empty_kv(live.mask)
        keys, values = (self._split_heads(dense(w, x, live)) for w in (self.key, self.value))
        new = [self._rotated(keys, live, start), values]
        keys, values = live.update(_overwrite, [*old[:2]], new)
        return KeyValues(keys, values, old.mask)

    def empty_kv(self, mask: Bool[Array, "batch positions"]) -> KeyValues:
        zeros = jnp.zeros((*mask.shape, *self.config.kv_shape), self.dtype)
        return KeyValues(zeros, zeros, mask)

    def _dot_product(self, layer: Layer) -> DotProduct:
        table = None if self.relative is None else self.relative[...]
        return DotProduct(self.config, self.causal, self.dropout, self.positions, table, layer)

    def _features(self, x: Float[Array, "batch length width"], live: Live) -> Array | None:
        if not (self.positions and self.positions.defines("features")):
            return None
        return live.map(self.positions.features, x)

    def _rotated(self, heads: Array, live: Live, start: Start) -> Array:
        if not (self.positions and self.positions.defines("rotate")):
            return heads
        return live.map(self.positions.rotate, heads, positions_from(start, live)).astype(
            self.dtype
        )

    def _split_heads(self, x: Float[Array, "... inner"]) -> Float[Array, "... heads head_dim"]:
        return x.reshape(*x.shape[:-1], -1, self.config.head_dim)


def _overwrite(_: list[Array], new: list[Array]) -> list[Array]:
    return new
