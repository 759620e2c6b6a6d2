"""The weights of a bank of experts."""

import jax
import jax.numpy as jnp
from flax import nnx

from sut.kernels import ExpertWeights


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
