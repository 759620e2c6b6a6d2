"""Norms of the residual stream."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from sut.config import ModelConfig
from sut.model.part import ModelPart

Rows = Float[Array, "*rows width"]


class Norm(ModelPart):
    """Works on each row by itself."""

    kind = "norm"
    needs = ("__call__",)

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.width, self.settings = config.width, config.settings_of(type(self))
        self.epsilon = config.norm_epsilon
        self.setup(rngs)

    def __call__(self, x: Rows) -> Rows:
        raise NotImplementedError


class RMSNorm(Norm):
    """`x / √(mean x² + ε) · scale` (Zhang and Sennrich, 2019)."""

    def setup(self, rngs: nnx.Rngs) -> None:
        self.scale = nnx.Param(nnx.initializers.ones(rngs.params(), (self.width,)))

    def __call__(self, x: Rows) -> Rows:
        x = x.astype(float)
        mean_square = jnp.square(x).mean(-1, keepdims=True)
        return x * (jax.lax.rsqrt(mean_square + self.epsilon) * _as_row(self.scale, x))


class LayerNorm(RMSNorm):
    """`(x − mean x) / √(variance + ε) · scale + bias` (Ba, Kiros and Hinton, 2016)."""

    def setup(self, rngs: nnx.Rngs) -> None:
        super().setup(rngs)
        self.bias = nnx.Param(nnx.initializers.zeros(rngs.params(), (self.width,)))

    def __call__(self, x: Rows) -> Rows:
        x = x.astype(float)
        return super().__call__(x - x.mean(-1, keepdims=True)) + _as_row(self.bias, x)


def make_norm(config: ModelConfig, rngs: nnx.Rngs) -> Norm:
    return config.part("norm_type")(config, rngs=rngs)


def _as_row(weight: nnx.Param, x: Rows) -> Float[Array, "*ones width"]:
    return jax.lax.broadcast_to_rank(weight[...], x.ndim)
