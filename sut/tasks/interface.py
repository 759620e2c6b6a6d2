"""`Task`, the base class of every task.

This file has what training needs. Each other caller has a small base class of its own:

- `Codec` (codec.py) turns text into ids and back, for prediction.
- `Scoring` (scoring.py) scores answers.
- `Reporting` (description.py) describes the task to a report.
- `DataKeys` (data_keys.py) says which configs suit the task.
- `TrainingRecord` (training_record.py) remembers which inputs training had.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sut.config import Config
from sut.data.batching import Batch
from sut.data.examples import Sequences
from sut.errors import LineError
from sut.model.extra_loss import ExtraLoss
from sut.tasks.data_keys import DataKeys
from sut.tasks.description import Reporting
from sut.tasks.training_record import TrainingRecord


class HeldOut(NamedTuple):
    inputs: list[str]
    references: list[str]
    origin: str  # Where the inputs came from, for messages.


class Task(DataKeys, Reporting, TrainingRecord):
    """Text in; examples, extra losses and metrics out. It is made as `cls(config, stored)`.

    `stored` is a folder that `store` wrote to, or None for a new run. A subclass sets `symbols` and
    `test_splits`, and gives the methods in `needs`. It should read its data only when a method
    first needs it, so that a trained model opens without the data.
    """

    kind = "task"
    needs: ClassVar[Sequence[str]] = ("examples", "held_out", "encode", "encode_target", "spell")
    stored_files: ClassVar[Sequence[str]] = ()  # The names of the files that `store` writes.
    test_splits: dict[str, str]  # Each name, with a few words on what the split holds.

    @classmethod
    def build(cls, config: Config, stored: Path | None) -> "Task":
        make: Any = cls
        return make(config, stored)

    def prepare(self) -> dict[str, Any]:
        """Get everything ready for training, and report on the training data."""
        return {"pairs": len(self.examples("train"))}

    def store(self, folder: Path) -> None:
        """Write what was learned from the data, such as a vocabulary."""

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """The batch to train on in place of this one, in the same shape."""
        return batch

    def losses(self) -> dict[str, ExtraLoss]:
        """The task's own terms of the loss, by the names that they are logged under."""
        return {}

    def held_out(self, split: str) -> HeldOut:
        """The inputs and the right answers of `valid` or one of `test_splits`, in their order."""
        raise NotImplementedError

    def held_out_ids(self, split: str) -> Sequences | None:
        """For running text, the tokens of those inputs, which are cut from a longer sequence."""
        return None

    def located(self, split: str, error: LineError) -> LineError:
        """A fault in the split's n-th input, renamed after that input's file and line."""
        return error
