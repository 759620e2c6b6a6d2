"""Geometric attention: a token reads the nearest match (Csordás, Irie and Schmidhuber, 2022)."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config import Config
from sut.kernels import Live
from sut.kernels.attended import Attended, Queries
from sut.kernels.nearest_match import nearest_match
from sut.model.attention.positions import Heads, PositionScheme, Scores
from sut.model.parameters import linear


class Geometric(PositionScheme):
    """A key matches with `p = sigmoid(alpha · q · k / √D + beta · direction + gamma)`."""

    @classmethod
    def check(cls, config: Config) -> None:
        for key, needed in (("pattern", "dense"), ("normaliser", "softmax")):
            if (value := getattr(config.model.attention, key)) != needed:
                raise ValueError(
                    f"model.attention.{key}={value} cannot go with geometric attention, which "
                    f"weighs all keys in its own way. Leave it at {needed}"
                )

    def attach(self, width: int, rngs: nnx.Rngs) -> None:
        heads = self.config.heads
        self.direction = linear(width, 2 * heads, role="logits", rngs=rngs)
        self.alpha, self.beta = nnx.Param(jnp.ones(heads)), nnx.Param(jnp.ones(heads))
        self.gamma = nnx.Param(jnp.zeros(heads))

    def features(self, x: Float[Array, "rows width"]) -> Float[Array, "rows features"]:
        """For each head, a score for looking right. Then the same for looking left."""
        return self.direction(x)

    def weigh(
        self,
        scores: Scores,
        visible: Bool[Array, "#groups #heads #queries 1 keys"],
        offset: Int[Array, "groups 1 queries 1 keys"],
        features: Float[Array, "groups queries features"] | None,
    ) -> Scores:
        assert features is not None
        alpha, beta, gamma = (
            x[...][None, :, None, None, None] for x in (self.alpha, self.beta, self.gamma)
        )
        right, left = jnp.split(features.swapaxes(1, 2)[..., None, None], 2, axis=1)
        logits = alpha * scores + beta * jnp.where(offset >= 0, right, left) + gamma
        return nearest_match(logits, visible & (offset != 0), offset)

    @property
    def is_fusable(self) -> bool:
        return not self.defines("bias") and type(self).weigh is Geometric.weigh

    def for_kernel(
        self, queries: Queries, attended: Attended, live: Live, features: Array | None
    ) -> tuple[Queries, Attended]:
        queries, directions = live.map(self._folded, queries, features)
        return queries, attended._replace(directions=directions)

    def _folded(
        self, queries: Heads, features: Float[Array, "rows features"]
    ) -> tuple[Heads, Float[Array, "rows 2 heads"]]:
        """`alpha · q`, and `beta · direction + gamma` for each side."""
        directions = features.reshape(len(features), 2, self.config.heads)
        beta, gamma = self.beta[...][None, None], self.gamma[...][None, None]
        return queries * self.alpha[...][None, None, :, None], beta * directions + gamma

    def macs_for(self, keys: Any) -> Any:
        return 0

    def macs_of_features(self) -> int:
        return self.macs()
