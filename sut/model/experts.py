"""Linear layers as the back ends take them: a bank of experts, or one for all tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sut.kernels import ExpertWeights, Live


class ExpertLinear(nnx.Module):
    """One linear layer for each expert. `Live.map_experts` applies it."""

    def __init__(
        self, experts: int, inputs: int, outputs: int, *, use_bias: bool, rngs: nnx.Rngs
    ) -> None:
        initialise = jax.nn.initializers.lecun_normal(batch_axis=0)
        self.kernel = nnx.Param(initialise(rngs.params(), (experts, inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros((experts, outputs))) if use_bias else None

    @property
    def weights(self) -> ExpertWeights:
        return ExpertWeights(self.kernel[...], None if self.bias is None else self.bias[...])


def dense(
    layer: nnx.Linear, x: Float[Array, "batch length inputs"], live: Live
) -> Float[Array, "batch length outputs"]:
    """`layer(x)` at the live tokens. Other rows may hold anything."""
    bias = None if layer.bias is None else layer.bias[...]
    return live.linear(x.astype(layer.dtype or float), layer.kernel[...], bias)
