"""A term of the loss beside the cross-entropy."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree
from pydantic import NonNegativeFloat

from sut.config import LossConfig, Section
from sut.config.registry import Part
from sut.model.outputs import StackOutput
from sut.model.transformer import Ids, Transformer

Scalar = Float[Array, ""]
Update = Int[Array, ""] | int


class Mean(NamedTuple):
    total: Scalar
    tokens: Scalar

    @property
    def value(self) -> Scalar:
        return self.total / jnp.maximum(self.tokens, 1)


class ForwardPass(NamedTuple):
    """The forward pass over one device's part of a batch."""

    stacks: dict[str, StackOutput]  # "encoder", "decoder" or both.
    source: Ids
    target: Ids
    model: Transformer


class ExtraLoss(Part):
    """A subclass gives `sums`.

    Those of all devices and microbatches are added up before `value` sees them, so the loss does
    not depend on how a batch was split. For that, each row must count by itself, and an empty one
    for nothing. A term that compares rows is a `BatchLoss`.
    """

    kind = "extra loss"
    needs: ClassVar[Sequence[str]] = ("sums",)
    needs_hidden_states = False  # Whether each stack is to keep its state after every step.

    class Settings(Section):
        weight: NonNegativeFloat = 1.0

    def __init__(self, config: LossConfig) -> None:
        self.config, self.settings = config, config.settings_of(type(self))

    def sums(self, forward: ForwardPass) -> PyTree:
        """Floats, each a sum over this part of the batch."""
        raise NotImplementedError

    def value(self, sums: Any) -> Scalar:
        """The unweighted term, which is logged. By default, `sums` is a `Mean`."""
        return sums.value

    def weight(self, update: Update) -> Scalar | float:
        """After so many finished updates."""
        return getattr(self.settings, "weight", 1.0)


class BatchLoss(ExtraLoss):
    """A term that compares the rows of a batch, which may lie on other devices or microbatches."""

    needs = ("features", "batch_sums")

    def features(self, forward: ForwardPass) -> PyTree:
        """Floats with a leading axis for the rows of this part. Each row's depend on it alone."""
        raise NotImplementedError

    def batch_sums(self, features: Any, model: Transformer) -> PyTree:
        """What `value` takes, from the features of the whole batch in its order.

        Any number of empty rows may follow. Of the model's experts, a device may hold only some.
        """
        raise NotImplementedError

    def sums(self, forward: ForwardPass) -> PyTree:
        """For a forward pass over the whole batch."""
        return self.batch_sums(self.features(forward), forward.model)
