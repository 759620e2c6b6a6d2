"""Position schemes for self-attention: relative, rotary, and rotary on a grid."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config import AttentionConfig, Config
from sut.config.part_settings import GridSettings, RotarySettings
from sut.kernels import Live
from sut.kernels.attended import Attended, Queries
from sut.model.part import ModelPart

Heads = Float[Array, "rows *k heads head_dim"]
Scores = Float[Array, "groups heads queries k keys"]


class PositionScheme(ModelPart):
    """The base class ignores positions. A subclass gives any of `rotate`, `bias` and `weigh`."""

    kind = "position scheme"
    needs = ("rotate|bias|weigh|relative_table",)

    def __init__(self, config: AttentionConfig, *, rngs: nnx.Rngs) -> None:
        self.config, self.settings = config, config.settings_of(type(self))
        self.setup(rngs)

    def attach(self, width: int, rngs: nnx.Rngs) -> None:
        """Make any weights whose shape depends on the width of the model."""

    def rotate(self, x: Heads, position: Int[Array, " rows"]) -> Heads:
        """Applied to each query and each key."""
        return x

    def bias(
        self, i: Int[Array, "#groups 1 queries 1"], j: Int[Array, "#groups 1 1 keys"]
    ) -> Float[Array, "#groups #heads queries keys"] | None:
        """Added to the score of the query at position `i` for the key at `j`."""
        return None

    def features(self, x: Float[Array, "rows width"]) -> Float[Array, "rows features"] | None:
        """What `weigh` needs to know of the query's token."""
        return None

    def weigh(
        self,
        scores: Scores,
        visible: Bool[Array, "#groups #heads #queries 1 keys"],
        offset: Int[Array, "groups 1 queries 1 keys"],
        features: Float[Array, "groups queries features"] | None,
    ) -> Scores:
        """The attention weights, in place of the softmax. `offset` is `j − i`."""
        raise NotImplementedError

    def relative_table(self, rngs: nnx.Rngs) -> nnx.Param | None:
        """The weights of the term in `relative.py`, which fused kernels know by themselves."""
        return None

    @property
    def is_fusable(self) -> bool:
        """Whether a back end's attention kernel can stand in for `bias` and `weigh`."""
        return not self.defines("bias") and not self.defines("weigh")

    def for_kernel(
        self, queries: Queries, attended: Attended, live: Live, features: Array | None
    ) -> tuple[Queries, Attended]:
        """What such a kernel must be given to do so."""
        return queries, attended

    def macs_for(self, keys: Any) -> Any:
        """For one query, over all heads, in a sequence of so many keys."""
        return self.macs()

    def macs_of_features(self) -> int:
        """For one token, whose experts share them."""
        return 0

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(PositionScheme, method)


class Relative(PositionScheme):
    """The paper's: a learned key for each clipped offset (Shaw, Uszkoreit and Vaswani, 2018)."""

    def relative_table(self, rngs: nnx.Rngs) -> nnx.Param:
        shape = (self.config.heads, self.config.head_dim, 2 * self.config.window + 1)
        return nnx.Param(jax.random.normal(rngs.params(), shape))

    def macs_for(self, keys: Any) -> Any:
        offsets = (2 * keys - 1).clip(0, 2 * self.config.window + 1)
        return offsets * self.config.heads * self.config.head_dim


class Rotary(PositionScheme):
    """Turns features `2n` and `2n + 1` by `position · base^(−2n/D)` (Su et al., 2021)."""

    Settings = RotarySettings

    @classmethod
    def check(cls, config: Config) -> None:
        if (size := config.model.attention.head_dim) % 2:
            raise ValueError(
                f"model.attention.head_dim={size} is odd, and rotary positions turn pairs of "
                "features. Make it even"
            )

    def angles(self, position: Int[Array, " rows"]) -> Float[Array, "rows pairs"]:
        size = self.config.head_dim
        frequency = self.settings.base ** -(jnp.arange(0, size, 2, dtype=float) / size)
        return jnp.outer(position.astype(float), frequency)

    def rotate(self, x: Heads, position: Int[Array, " rows"]) -> Heads:
        size, angle = self.config.head_dim, self.angles(position)[:, None]
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        a, b = jnp.unstack(x.reshape(len(x), -1, size // 2, 2), axis=-1)
        return jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)


class Grid(Rotary):
    """Axial RoPE on a grid that wraps round. The pairs of features take the axes in turn.

    The `m`-th pair of an axis makes `m` whole turns along it.
    """

    Settings = GridSettings  # type: ignore[assignment]

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        attention = config.model.attention
        if attention.head_dim < (needed := 2 * len(attention.settings_of(cls).shape)):
            raise ValueError(
                f"model.attention.head_dim={attention.head_dim} has no pair of features for some "
                f"axes of the grid. Raise it to {needed}"
            )

    def angles(self, position: Int[Array, " rows"]) -> Float[Array, "rows pairs"]:
        shape = self.settings.shape
        turns, axes = np.divmod(np.arange(self.config.head_dim // 2), len(shape))
        stride = np.array([math.prod(shape[axis + 1 :]) for axis in axes], np.float32)
        frequency = (2 * np.pi * (turns + 1) / np.take(shape, axes)).astype(np.float32)
        # Fused kernels have no integer division. Whole turns make a remainder needless.
        coordinate = ((position.astype(float)[:, None] + 0.5) * (1 / stride)[None]).astype(int)
        return coordinate.astype(float) * frequency[None]
