"""All that training and inference know of a task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool

from sut.data.batching import Batch
from sut.data.examples import Examples
from sut.model import Symbols


class HeldOut(NamedTuple):
    inputs: list[str]
    references: list[str]
    origin: str  # Of the inputs, for messages.


class Task(Protocol):
    """Making a task reads no data: its methods do, when first they need it."""

    symbols: Symbols
    metric: str  # The chief one of those that `score` gives.
    ranked_by: Literal["accuracy", "loss"]  # On validation data, to choose the best checkpoints.
    test_splits: dict[str, str]  # Each name, with a few words on what the split holds.

    def prepare(self) -> dict[str, Any]:
        """Get everything ready for training, and report on the training data."""

    def store(self, folder: Path) -> None:
        """Write what was learned from the data. `make_task` reads it back."""

    def examples(self, split: Literal["train", "valid"]) -> Examples: ...

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """The batch to train on in place of this one, in the same shape."""

    def held_out(self, split: str) -> HeldOut:
        """The inputs and the right outputs of `valid` or one of `test_splits`, in their order."""

    def encode(self, line: str) -> list[int]:
        """The ids of one input. Raises `UserError` if it is malformed or too long."""

    def encode_target(self, line: str) -> list[int]:
        """The same for one output."""

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        """Which ids an answer may hold."""

    def spell(self, ids: Sequence[int]) -> list[str]:
        """The token that each id stands for."""

    def decode(self, ids: Sequence[int]) -> str:
        """An answer as one line of text."""

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]: ...
