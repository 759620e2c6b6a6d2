"""Which inputs a task's model was trained on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from sut.data.examples import Examples
from sut.data.provenance import DataFile, Keys, Provenance, hashed
from sut.tasks.codec import Codec
from sut.tasks.scoring import Scoring


class TrainingRecord(Codec, Scoring):
    """The side of a task that runs and exports use, so that no score hides a leak.

    By default an input is known by the hash of its ids.
    """

    # Whoever opens a stored model sets these.
    read_provenance: Callable[[], Provenance] = Provenance
    is_inherited: bool = False  # Whether a new run starts from it.
    withheld: Mapping[str, Sequence[DataFile]] = {}  # By data key: the files that an export omits.

    def examples(self, split: Literal["train", "valid"]) -> Examples:
        raise NotImplementedError

    @cached_property
    def provenance(self) -> Provenance:
        return self.read_provenance()

    def provenance_after(self, examples: Examples | None) -> Provenance:
        """Once the model has trained on this task's data, whose examples may be at hand."""
        if (keys := self.training_keys(examples)) is None:
            return self.provenance.noting(has_all_keys=False)
        return self.provenance.adding(keys)

    def training_keys(self, examples: Examples | None) -> Keys | None:
        if self.scored_by_likelihood:
            return None
        source = (examples or self.examples("train")).source
        ids = source.tokens.astype("<i4", copy=False)
        spans = zip(source.starts, source.lengths, strict=True)
        return hashed(ids[start : start + length].tobytes() for start, length in spans)

    def input_keys(self, inputs: Iterable[str]) -> Keys:
        encoded = (self.encode(x) if x.strip() else [] for x in inputs)
        return hashed(np.array(ids, "<i4").tobytes() for ids in encoded)

    def seen_in_training(self, inputs: Sequence[str]) -> int | None:
        """How many of these inputs training had, or None if that is not known."""
        if not (self.provenance.notes.has_all_keys and len(self.provenance.keys)):
            return None
        return int(self.provenance.has(self.input_keys(inputs)).sum())

    def known_digests(self) -> dict[Path, str]:
        """The SHA-256 of files that the task has hashed already, which saves reading them again."""
        return {}
