"""The arrays that pass from one update to the next."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from sut.model.weights import Weights
from sut.training.segments import Carry


class TrainState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState
    average: Weights | None = None  # With `train.ema`, of each weight that takes a gradient.
    carry: Carry | None = None  # With `train.segment_steps`.

    @property
    def for_inference(self) -> Weights:
        return self.weights | (self.average or {})

    def stored(self) -> dict[str, PyTree]:
        """The parts of a checkpoint. Its `weights` are always those to score and export."""
        parts = {"weights": self.for_inference, "optimizer": self.optimizer}
        if self.average:
            parts["unaveraged"] = {name: self.weights[name] for name in self.average}
        return parts | ({"carry": self.carry} if self.carry else {})

    @classmethod
    def restored(cls, weights: Weights, optimizer: Any, unaveraged: Any = None) -> "TrainState":
        average = unaveraged and {name: weights[name] for name in unaveraged}
        return cls(weights | (unaveraged or {}), optimizer, average)


def averaged(average: Any, weights: Weights, decay: float, updates: Int[Array, ""]) -> Weights:
    """The mean of the weights after each update so far, where that of `n` ago counts `decay ** n`.

    This is Adam's correction: the weights from before the first update count for nothing.
    """
    share = (1 - decay) / -jnp.expm1(updates * math.log(decay))
    return jax.tree.map(lambda old, new: old + share * (new - old), average, weights)
