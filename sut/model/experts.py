"""Linear layers as the back ends take them: a bank of experts, or one for all tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from sut.kernels import Experts, ExpertWeights, Live, Pairs
from sut.model.parameters import LowRankFactors, parameter
from sut.model.token_adapters import FactorsByStep


class ExpertLinear(nnx.Module):
    """One linear layer for each expert."""

    low_rank: LowRankFactors | FactorsByStep | None = None
    packed: Any = None  # As for `Linear`.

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
        if isinstance(self.low_rank, FactorsByStep):
            return live.map(jnp.add, y, self.low_rank(chosen, Pairs(x, gates), live))
        factors = Experts([ExpertWeights(w) for w in self.low_rank])
        return live.map(jnp.add, y, live.map_experts(factors, chosen, Pairs(x, gates)))

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(*_kernel_and_bias(self))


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
    x, factors = x.astype(layer.dtype or float), getattr(layer, "low_rank", None)
    y = live.project(x, *_kernel_and_bias(layer))
    if isinstance(factors, FactorsByStep):
        return live.map(jnp.add, y, factors(None, Pairs(x[:, :, None]), live)[:, :, 0])
    if factors:
        return live.map(jnp.add, y, live.project(live.project(x, factors[0]), factors[1]))
    return y


def _kernel_and_bias(layer: nnx.Linear | ExpertLinear) -> tuple[Any, Array | None]:
    packed, factors = getattr(layer, "packed", None), getattr(layer, "low_rank", None)
    bias = None if layer.bias is None or isinstance(factors, FactorsByStep) else layer.bias[...]
    return layer.kernel[...] if packed is None else packed, bias
