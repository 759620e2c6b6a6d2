"""The mixture of feed-forward experts: `Σ_e g_e · (activation(x U_e + u_e) V_e + v_e)`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sut.config import FeedForwardConfig
from sut.kernels import Experts, Live, Pairs
from sut.kernels.hashing import Seeds
from sut.model.activations import Activation
from sut.model.dropout import Key, dropout, row_seeds, split
from sut.model.experts import ExpertLinear
from sut.model.router import Routing, make_router

States = Float[Array, "batch length width"]


class _Shared(nnx.Module):
    """An expert that every token takes, with a gate of 1 (Dai et al., 2024)."""

    def __init__(self, width: int, inputs: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.up = ExpertLinear(1, width, inputs, use_bias=True, rngs=rngs)
        self.down = ExpertLinear(1, hidden, width, use_bias=True, rngs=rngs)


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
        self.router = make_router(width, config, dropout=dropout, dtype=dtype, rngs=rngs)
        self.activation: Activation = config.part("activation")(config, rngs=rngs)
        inputs = config.hidden * self.activation.inputs_per_unit
        self.up = ExpertLinear(config.experts, width, inputs, use_bias=True, rngs=rngs)
        self.down = ExpertLinear(config.experts, config.hidden, width, use_bias=True, rngs=rngs)
        self.shared = nnx.List(
            [_Shared(width, inputs, config.hidden, rngs) for _ in range(config.shared_experts)]
        )

    def __call__(self, x: States, live: Live, key: Key = None) -> tuple[States, Routing]:
        router_key, dropout_key, *shared_keys = split(key, 2 + len(self.shared))
        routing = self.router(x, live, router_key)
        y = self.mix(x, routing, live, dropout_key)
        everyone = Routing(None, jnp.ones((*x.shape[:2], 1)), None)
        for expert, own_key in zip(self.shared, shared_keys, strict=True):
            y = live.map(jnp.add, y, self._run(expert.up, expert.down, x, everyone, live, own_key))
        return y, routing

    def mix(self, x: States, routing: Routing, live: Live, key: Key = None) -> States:
        """The gated sum of the experts that `routing` chose."""
        return self._run(self.up, self.down, x, routing, live, key)

    @jax.named_scope("feed_forward")
    def _run(
        self,
        up: ExpertLinear,
        down: ExpertLinear,
        x: States,
        routing: Routing,
        live: Live,
        key: Key,
    ) -> States:
        experts = Experts([up.weights, down.weights], self._activate)
        seeds = row_seeds(key, self.dropout, routing.gates.shape)
        pairs = Pairs(x[:, :, None].astype(self.dtype), routing.gates, seeds)
        return live.map_experts(experts, routing.chosen, pairs)

    def _activate(
        self, x: Float[Array, "*rows inputs"], seeds: Seeds | None
    ) -> Float[Array, "*rows hidden"]:
        like = jax.ShapeDtypeStruct((*x.shape[:-1], self.activation.hidden), x.dtype)
        return dropout(
            self.activation.checked("__call__", self.activation(x), like), self.dropout, seeds
        )
