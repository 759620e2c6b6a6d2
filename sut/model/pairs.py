"""One encoder for both inputs of a pair, which meet only in the classifier."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Shaped

from sut.config import Config
from sut.config.part_settings import SiameseSettings
from sut.kernels.arrays import keep_rows, select_rows
from sut.model.activations import gelu
from sut.model.outputs import StackOutput
from sut.model.parameters import linear
from sut.model.part import OptionalPart

Rows = Float[Array, "batch width"]


class PairEncoder(OptionalPart):
    """Each input passes the encoder by itself. A subclass joins the states of their starts."""

    kind = "pair encoder"
    needs = ("__call__",)

    @classmethod
    def check(cls, config: Config) -> None:
        model = config.model
        if cls is PairEncoder:
            return
        chosen = f"model.pair_encoder={model.pair_encoder}"
        if model.layout != "classifier":
            raise ValueError(
                f"{chosen} needs model.layout=classifier. Set that, or set it to joint"
            )
        if not config.data.part("task").has_separator:
            raise ValueError(
                f"{chosen} needs inputs in two parts, which {config.data.task} does not have. "
                "Set it to joint"
            )
        if model.segment_embedding:
            raise ValueError(
                f"{chosen} treats both inputs alike. Set model.segment_embedding=false"
            )
        if model.halting and model.part("halting_rule").scores_every_step:
            raise ValueError(
                f"{chosen} halts each input by itself, and {model.halting_rule} scores an answer "
                "at each step. Choose another model.halting_rule"
            )

    def __call__(self, u: Rows, v: Rows) -> Rows:
        """What the classifier reads."""
        raise NotImplementedError


class Siamese(PairEncoder):
    """A perceptron on `[u, v, u · v, |u − v|]` (Conneau et al., 2017)."""

    Settings = SiameseSettings

    def setup(self, rngs: nnx.Rngs) -> None:
        self.up = linear(4 * self.config.width, self.settings.hidden, rngs=rngs)
        self.down = linear(self.settings.hidden, self.config.width, rngs=rngs)

    def __call__(self, u: Rows, v: Rows) -> Rows:
        return self.down(gelu(self.up(jnp.concatenate([u, v, u * v, jnp.abs(u - v)], axis=1))))


class Sides(NamedTuple):
    """Where a pair's two inputs lie in its sequence. The second starts at the first separator."""

    first: Bool[Array | np.ndarray, "batch length"]
    second: Bool[Array | np.ndarray, "batch length"]

    @classmethod
    def of(cls, ids: Int[Array | np.ndarray, "batch length"], separator: int | None) -> "Sides":
        """A further separator closes the second input, and is not read."""
        is_separator: Any = ids == separator
        passed = is_separator.cumsum(1)
        return cls((ids >= 0) & (passed == 0), (ids >= 0) & (passed == 1))

    @property
    def boundary(self) -> Any:
        return self.first.sum(1)

    def apart(self, x: Shaped[Array | np.ndarray, "batch length"], fill: int = 0) -> Any:
        """A sequence for each first input, and then one for each second input."""
        xp: Any = self.first.__array_namespace__()
        place = (xp.arange(x.shape[1])[None] + self.boundary[:, None]) % x.shape[1]
        second = xp.take_along_axis(xp.where(self.second, x, fill), place, axis=1)
        return xp.concatenate([xp.where(self.first, x, fill), second])

    def together(self, output: StackOutput) -> StackOutput:
        """With each token back in its place."""
        by_step = jax.vmap(self._rejoined)
        tokens = {name: getattr(output, name) for name in ("states", "mask", "depth", "cost")}
        steps = {name: getattr(output, name) for name in ("remaining", "routing", "hidden_states")}
        return output._replace(
            **jax.tree.map(self._rejoined, tokens), **jax.tree.map(by_step, steps), end=None
        )

    def _rejoined(self, x: Shaped[Array, "inputs length *rest"]) -> Array:
        first, second = jnp.split(x, 2)
        place = jnp.maximum(jnp.arange(x.shape[1])[None] - self.boundary[:, None], 0)
        second = second[jnp.arange(len(second))[:, None], place]
        return select_rows(
            jnp.asarray(self.first), first, keep_rows(jnp.asarray(self.second), second)
        )
