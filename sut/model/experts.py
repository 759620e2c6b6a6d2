"""Linear layers as the back ends take them: a bank of experts, or one for all tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from sut.kernels import Experts, ExpertWeights, Live, Pairs
from sut.model.parameters import LowRankFactors, parameter


class ExpertLinear(nnx.Module):
    """One linear layer for each expert."""

    low_rank: LowRankFactors | None = None

    def __init__(
        self, experts: int, inputs: int, outputs: int, *, use_bias: bool, rngs: nnx.Rngs
    ) -> None:
        initialise = jax.nn.initializers.lecun_normal(batch_axis=0)
        kernel = initialise(rngs.params(), (experts, inputs, outputs))
        self.kernel = parameter(kernel, ("experts", "inputs", "outputs"), "hidden")
        bias = jnp.zeros((experts, outputs))
        self.bias = parameter(bias, ("experts", "outputs")) if use_bias else None

    def __call__(
        self,
        x: Float[Array, "batch length #k inputs"],
        chosen: Int[Array, "batch length k"] | None,
        live: Live,
        gates: Float[Array, "batch length k"] | None = None,
    ) -> Float[Array, "batch length *each outputs"]:
        """The result of each chosen expert or, with `gates`, their weighted sum."""
        y = live.map_experts(Experts([self.weights]), chosen, Pairs(x, gates))
        if self.low_rank is None:
            return y
        factors = Experts([ExpertWeights(w) for w in self.low_rank])
        return live.map(jnp.add, y, live.map_experts(factors, chosen, Pairs(x, gates)))

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(self.kernel[...], None if self.bias is None else self.bias[...])


def remove_biases(module: nnx.Module) -> None:
    """From each linear layer but a gate's, whose bias is what keeps it closed at first."""
    for path, layer in nnx.iter_graph(module):
        if isinstance(layer, nnx.Linear | ExpertLinear) and "gate" not in path:
            layer.bias = nnx.data(None)
            if isinstance(layer, nnx.Linear):
                layer.use_bias = False


def dense(
    layer: nnx.Linear, x: Float[Array, "batch length inputs"], live: Live
) -> Float[Array, "batch length outputs"]:
    """`layer(x)` at the live tokens, in the layer's type. Other rows may hold anything."""
    bias = None if layer.bias is None else layer.bias[...]
    x = x.astype(layer.dtype or float)
    y = live.project(x, layer.kernel[...], bias)
    if factors := getattr(layer, "low_rank", None):
        return live.map(jnp.add, y, live.project(live.project(x, factors[0]), factors[1]))
    return y
