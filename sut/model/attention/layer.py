"""The attention sublayer, and the paper's mixture of multi-head attention."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from sut.config import AttentionConfig
from sut.kernels import Live
from sut.kernels.attended import Queries, Start
from sut.model.attention.dot_product import DotProduct
from sut.model.attention.key_values import CacheView, KeyValues
from sut.model.attention.patterns import Layer
from sut.model.attention.positions import PositionScheme
from sut.model.attention.routes import attend, positions_from
from sut.model.dropout import Key, row_seeds, split
from sut.model.experts import ExpertLinear, dense
from sut.model.parameters import linear
from sut.model.router import Routing, make_router
from sut.model.sublayer import Sublayer

States = Float[Array, "batch length width"]
KeysOrValues = Float[Array, "batch length kv_heads head_dim"]


class AttentionSublayer(Sublayer):
    """Positions, masks and the KV cache. A subclass gives `setup`, `keys_and_values` and `forward`.

    Cross-attention (`relative=False`) has no positions and no pattern.
    """

    kind = "attention sublayer"
    needs = ("keys_and_values", "forward")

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
        self.causal = causal
        super().__init__(width, config, dropout=dropout, dtype=dtype, rngs=rngs)
        scheme = config.part("positions")
        self.positions: PositionScheme | None = scheme(config, rngs=rngs) if relative else None
        self.relative = self.positions and self.positions.relative_table(rngs)
        if self.positions:
            self.positions.attach(width, rngs)

    def keys_and_values(self, x: States, live: Live) -> tuple[KeysOrValues, KeysOrValues]:
        raise NotImplementedError

    def forward(
        self, x: States, attend: Callable[[Queries], Queries], live: Live, key: Key
    ) -> tuple[States, Routing | None]:
        """What is added to the residual stream, and what any router did."""
        raise NotImplementedError

    def kv_macs(self) -> int:
        """The part of `macs` that goes into `keys_and_values`."""
        return 2 * self.width * math.prod(self.config.kv_shape)

    @jax.named_scope("attention")
    def __call__(
        self,
        x: States,
        memory: KeyValues | CacheView,
        live: Live,
        key: Key = None,
        start: Start = 0,
        layer: Layer = 0,
    ) -> tuple[States, Routing | None]:
        """`start` is the position of the first token of `x`. `layer` picks a pattern's mask."""
        own_key, dropout_key = split(key, 2)
        seeds = row_seeds(dropout_key, self.dropout, x.shape[:2])

        def attend_to_memory(q: Queries) -> Queries:
            shape = (*x.shape[:2], *q.shape[2:3], self.config.heads, self.config.head_dim)
            self.checked("forward", q, jax.ShapeDtypeStruct(shape, q.dtype))
            q, features = self._rotated(q.astype(self.dtype), live, start), self._features(x, live)
            return attend(self._dot_product(layer), q, memory, live, seeds, start, features)

        return self.forward(x, attend_to_memory, live, own_key)

    def project_kv(
        self, x: States, live: Live, old: KeyValues | None = None, start: Start = 0
    ) -> KeyValues:
        """The keys and values of the live tokens of `x`. Other tokens keep their `old` ones."""
        old, new = old or self.empty_kv(live.mask), self.new_kv(x, live, start)
        keys, values = live.update(_overwrite, [*old[:2]], [*new[:2]])
        return KeyValues(keys, values, old.mask)

    @jax.named_scope("keys_and_values")
    def new_kv(self, x: States, live: Live, start: Start) -> KeyValues:
        """The same, with anything at other tokens."""
        like = jax.ShapeDtypeStruct((*live.mask.shape, *self.config.kv_shape), self.dtype)
        found = self.checked("keys_and_values", tuple(self.keys_and_values(x, live)), (like, like))
        keys, values = (y.astype(self.dtype) for y in found)
        return KeyValues(self._rotated(keys, live, start), values, live.mask)

    def empty_kv(self, mask: Bool[Array, "batch positions"]) -> KeyValues:
        zeros = jnp.zeros((*mask.shape, *self.config.kv_shape), self.dtype)
        return KeyValues(zeros, zeros, mask)

    def _dot_product(self, layer: Layer) -> DotProduct:
        table = None if self.relative is None else self.relative[...]
        return DotProduct(self.config, self.causal, self.dropout, self.positions, table, layer)

    def _features(self, x: States, live: Live) -> Array | None:
        if not (self.positions and self.positions.defines("features")):
            return None
        return live.map(self.positions.features, x)

    def _rotated(self, heads: Array, live: Live, start: Start) -> Array:
        if not (self.positions and self.positions.defines("rotate")):
            return heads
        return live.map(self.positions.rotate, heads, positions_from(start, live)).astype(
            self.dtype
        )


class Attention(AttentionSublayer):
    """The paper's: shared keys and values, and a query and an output for each expert."""

    def setup(self, rngs: nnx.Rngs) -> None:
        width, config, dtype = self.width, self.config, self.dtype
        inner, kv_inner = config.heads * config.head_dim, math.prod(config.kv_shape)
        self.router = make_router(width, config, dropout=self.dropout, dtype=dtype, rngs=rngs)
        self.key = linear(width, kv_inner, use_bias=False, dtype=dtype, rngs=rngs)
        self.value = linear(width, kv_inner, use_bias=False, dtype=dtype, rngs=rngs)
        self.query = ExpertLinear(config.experts, width, inner, use_bias=False, rngs=rngs)
        self.out = ExpertLinear(config.experts, inner, width, use_bias=False, rngs=rngs)

    def keys_and_values(self, x: States, live: Live) -> tuple[KeysOrValues, KeysOrValues]:
        keys, values = (self._split_heads(dense(w, x, live)) for w in (self.key, self.value))
        return keys, values

    def forward(
        self, x: States, attend: Callable[[Queries], Queries], live: Live, key: Key
    ) -> tuple[States, Routing]:
        chosen, gates, _ = routing = self.router(x, live, key)
        # q_e = x W_q^e, for each chosen expert e
        q = self.query(x[:, :, None].astype(self.dtype), chosen, live)
        # a_e = softmax(q_e Kᵀ / √D + the term for positions) V, for each head
        a = attend(self._split_heads(q))
        # y = Σ_e g_e · a_e W_o^e
        return self.out(a.reshape(q.shape), chosen, live, gates), routing

    def _split_heads(self, x: Float[Array, "... inner"]) -> Float[Array, "... heads head_dim"]:
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.config.head_dim, self.config.head_dim)


def _overwrite(_: list[Array], new: list[Array]) -> list[Array]:
    return new
