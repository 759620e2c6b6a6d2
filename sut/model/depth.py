"""How many steps a tied model takes at each update of training."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from sut.config import Config
from sut.config.part_settings import PoissonDepthSettings, UniformDepthSettings
from sut.config.registry import Part
from sut.errors import UserError
from sut.kernels.arrays import select_rows
from sut.model.halting.rules import Halting

Steps = Int[Array, ""]


class LoopState(NamedTuple):
    """Where an earlier pass left the loop."""

    halting: Halting
    goes_on: Bool[Array, " batch"]  # The other sequences start afresh.

    def or_afresh(self, fresh: Halting) -> Halting:
        return jax.tree.map(partial(select_rows, self.goes_on), self.halting, fresh)


class Unrolling(NamedTuple):
    """In place of `model.steps`, for one pass."""

    steps: Steps
    backprop_steps: int | None = None  # Gradients pass through only so many, counted from the last.
    start: LoopState | None = None

    def truncates(self, steps: int) -> bool:
        return self.backprop_steps is not None and self.backprop_steps < steps


class DepthSampler(Part):
    """Draws the depth of each update. A subclass gives `draw`."""

    kind = "depth sampler"
    needs = ("draw",)

    def __init__(self, config: Config) -> None:
        """What only training needs is checked here, so that a trained model's steps may change."""
        self.config, self.settings = config, config.train.settings_of(type(self))
        if config.train.backprop_steps:
            _check_truncation(config)

    @classmethod
    def check(cls, config: Config) -> None:
        if not config.model.tied:
            raise ValueError(
                f"train.depth={config.train.depth} needs a loop, and an untied model has none. "
                "Set it to fixed"
            )

    def draw(self, key: PRNGKeyArray) -> Steps:
        """It is then clipped, to lie from 1 to `model.steps`."""
        return jnp.asarray(self.config.model.steps)

    def __call__(self, key: PRNGKeyArray) -> Unrolling | None:
        steps = self.draw(key).astype(int).clip(1, self.config.model.steps)
        return Unrolling(steps, self.config.train.backprop_steps)


class FixedDepth(DepthSampler):
    """Every update takes `model.steps`."""

    @classmethod
    def check(cls, config: Config) -> None:
        """It suits an untied model too."""

    def __call__(self, key: PRNGKeyArray) -> Unrolling | None:
        return super().__call__(key) if self.config.train.backprop_steps else None


class UniformDepth(DepthSampler):
    """Any number from `least` to `most`, which is `model.steps` unless it is set."""

    Settings = UniformDepthSettings

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        least, most, steps = self.settings.least, self.settings.most, config.model.steps
        if least > min(most or steps, steps):
            limit = f"model.steps={steps}" if least > steps else f"train.uniform.most={most}"
            raise UserError(f"train.uniform.least={least} is more than {limit}. Lower it.")

    def draw(self, key: PRNGKeyArray) -> Steps:
        most = self.settings.most or self.config.model.steps
        return jax.random.randint(key, (), self.settings.least, most + 1)


class PoissonDepth(DepthSampler):
    """`1 + Poisson(rate)`, where the rate is log-normal with this `mean` (Geiping et al., 2025)."""

    Settings = PoissonDepthSettings

    def draw(self, key: PRNGKeyArray) -> Steps:
        (first, second), sigma = jax.random.split(key), self.settings.sigma
        rate = self.settings.mean * jnp.exp(sigma * jax.random.normal(first) - sigma**2 / 2)
        return 1 + jax.random.poisson(second, rate)


def _check_truncation(config: Config) -> None:
    model, chosen = config.model, f"train.backprop_steps={config.train.backprop_steps}"
    if not model.tied:
        raise UserError(f"{chosen} needs a loop, and an untied model has none. Set it to null.")
    # Under a drawn depth, each step is among the last in some updates.
    if (model.halting or model.log_steps) and config.train.depth == "fixed":
        raise UserError(
            f"{chosen} would leave tokens that stop early with no gradient. "
            "Set train.depth=uniform, or use train.segment_steps in its place."
        )
    if model.injection == "none":
        raise UserError(
            f"{chosen} would cut the embeddings off from the loss. Set model.injection=add."
        )
