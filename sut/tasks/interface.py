"""All that training and inference know of a task."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from sut.data.batching import Batch
from sut.data.examples import Examples
from sut.model import Symbols


class Task(Protocol):
    """Making a task reads no data: `examples` does, when first asked."""

    symbols: Symbols
    metric: str  # Its name. Higher is better.
    test_splits: dict[str, str]  # Each name, with a few words on what the split holds.
    target_length: int  # The most tokens that an answer has.

    def examples(self, split: str) -> Examples:
        """The examples of `train`, `valid` or one of `test_splits`."""

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """The batch to train on in place of this one, in the same shape."""

    def encode(self, line: str) -> list[int]:
        """The ids of one input. Raises `UserError` if it is malformed or too long."""

    def spell(self, ids: Sequence[int]) -> list[str]:
        """The token that each id stands for."""

    def decode(self, ids: Sequence[int]) -> str:
        """An answer as text."""

    def score(self, answers: Sequence[Sequence[int]], examples: Examples) -> float:
        """The metric."""
