"""The mixture of feed-forward experts: `Σ_e g_e · (gelu(x U_e + u_e) V_e + v_e)`."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from sut.config import FeedForwardConfig
from sut.kernels import Experts, Live, Pairs
from sut.model.dropout import Key, dropout, row_keys, split
from sut.model.experts import ExpertLinear
from sut.model.gelu import gelu
from sut.model.router import Router, Routing


class FeedForward(nnx.Module):
    def __init__(
        self,
        width: int,
        config: FeedForwardConfig,
        *,
        dropout: float = 0.0,
        dtype: str = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        self.dropout = dropout
        self.dtype = dtype
        self.router = Router(width, config, dropout=dropout, rngs=rngs)
        self.up = ExpertLinear(config.experts, width, config.hidden, use_bias=True, rngs=rngs)
        self.down = ExpertLinear(config.experts, config.hidden, width, use_bias=True, rngs=rngs)

    def __call__(
        self, x: Float[Array, "batch length width"], live: Live, key: Key = None
    ) -> tuple[Float[Array, "batch length width"], Routing]:
        router_key, dropout_key = split(key, 2)
        routing = self.router(x, live, router_key)
        return self.mix(x, routing, live, dropout_key), routing

    @jax.named_scope("feed_forward")
    def mix(
        self, x: Float[Array, "batch length width"], routing: Routing, live: Live, key: Key = None
    ) -> Float[Array, "batch length width"]:
        """The gated sum of the experts that `routing` chose."""
        experts = Experts([self.up.weights, self.down.weights], self._activate)
        keys = row_keys(key, self.dropout, routing.gates.shape)
        pairs = Pairs(x[:, :, None].astype(self.dtype), routing.gates, keys)
        return live.map_experts(experts, routing.chosen, pairs)

    def _activate(self, x: Float[Array, "*rows hidden"], keys: Key) -> Float[Array, "*rows hidden"]:
        return dropout(gelu(x), self.dropout, keys)
