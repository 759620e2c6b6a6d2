"""The mixture of feed-forward experts: `Σ_e g_e · (activation(x U_e + u_e) V_e + v_e)`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sut.kernels import Experts, Live, Pairs
from sut.kernels.hashing import Seeds
from sut.model.activations import Activation
from sut.model.dropout import Key, dropout, row_seeds, split
from sut.model.experts import ExpertLinear
from sut.model.router import Routing, make_router
from sut.model.sublayer import Sublayer

States = Float[Array, "batch length width"]


class FeedForwardSublayer(Sublayer):
    """Works on each token by itself. A subclass gives `setup` and `__call__`."""

    kind = "feed-forward sublayer"
    needs = ("__call__",)

    def __call__(self, x: States, live: Live, key: Key = None) -> tuple[States, Routing | None]:
        """What is added to the residual stream, and what any router did."""
        raise NotImplementedError


class FeedForward(FeedForwardSublayer):
    def setup(self, rngs: nnx.Rngs) -> None:
        width, config = self.width, self.config
        self.router = make_router(width, config, dropout=self.dropout, dtype=self.dtype, rngs=rngs)
        self.activation: Activation = config.part("activation")(config, rngs=rngs)
        inputs = config.hidden * self.activation.inputs_per_unit

        def layers(experts: int) -> dict[str, ExpertLinear]:
            return {
                "up": ExpertLinear(experts, width, inputs, use_bias=True, rngs=rngs),
                "down": ExpertLinear(experts, config.hidden, width, use_bias=True, rngs=rngs),
            }

        self.up, self.down = layers(config.experts).values()
        self.shared = nnx.List([nnx.Dict(layers(1)) for _ in range(config.shared_experts)])

    def __call__(self, x: States, live: Live, key: Key = None) -> tuple[States, Routing]:
        router_key, dropout_key, *shared_keys = split(key, 2 + len(self.shared))
        routing = self.router(x, live, router_key)
        y = self.mix(x, routing, live, dropout_key)
        # Every token takes each shared expert, with a gate of 1 (Dai et al., 2024).
        for expert, own_key in zip(self.shared, shared_keys, strict=True):
            everyone = Routing(None, jnp.ones((*x.shape[:2], 1)), None)
            shared = self._run(expert["up"], expert["down"], x, everyone, live, own_key)
            y = live.map(jnp.add, y, shared)
        return y, routing

    def mix(self, x: States, routing: Routing, live: Live, key: Key = None) -> States:
        """The gated sum of the experts that `routing` chose."""
        return self._run(self.up, self.down, x, routing, live, key)

    def macs(self) -> int:
        return super().macs() + (self.config.top_k + len(self.shared)) * self.activation.macs()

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
        seeds = row_seeds(key, self.dropout, routing.gates.shape)
        pairs = Pairs(x[:, :, None].astype(self.dtype), routing.gates, seeds)
        if up.low_rank:  # It joins in before the activation, so the two layers cannot be fused.
            hidden = live.map(self._activate, up(pairs.x, routing.chosen, live), seeds)
            return down(hidden, routing.chosen, live, routing.gates)
        return live.map_experts(
            Experts([up.weights, down.weights], self._activate), routing.chosen, pairs
        )

    def _activate(
        self, x: Float[Array, "*rows inputs"], seeds: Seeds | None
    ) -> Float[Array, "*rows hidden"]:
        like = jax.ShapeDtypeStruct((*x.shape[:-1], self.activation.hidden), x.dtype)
        return dropout(
            self.activation.checked("__call__", self.activation(x), like), self.dropout, seeds
        )
