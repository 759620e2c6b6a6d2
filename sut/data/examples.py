"""Token sequences of different lengths, stored end to end."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

from sut.model import PADDING

Indices = Int[np.ndarray, " examples"]


@dataclass(frozen=True)
class Sequences:
    tokens: Int[np.ndarray, " tokens"]
    starts: Int[np.ndarray, " examples"]
    lengths: Int[np.ndarray, " examples"]

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> Self:
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        return cls.end_to_end(np.fromiter(chain(*sequences), np.int32), lengths)

    @classmethod
    def of_arrays(cls, arrays: Sequence[Int[np.ndarray, "rows length"]]) -> Self:
        lengths = np.concatenate([np.full(len(rows), rows.shape[1]) for rows in arrays])
        tokens = np.concatenate([rows.ravel() for rows in arrays], dtype=np.int32)
        return cls.end_to_end(tokens, lengths)

    @classmethod
    def end_to_end(
        cls, tokens: Int[np.ndarray, " tokens"], lengths: Int[np.ndarray, " examples"]
    ) -> Self:
        return cls(tokens, np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Int[np.ndarray, " length"]:
        return self.tokens[self.starts[index] :][: self.lengths[index]]

    def select(self, indices: Indices) -> "Sequences":
        return Sequences(self.tokens, self.starts[indices], self.lengths[indices])

    def masked(self, keep: Bool[np.ndarray, " examples"]) -> "Sequences":
        """The others become empty."""
        return Sequences(self.tokens, self.starts, np.where(keep, self.lengths, 0))

    def padded(self, rows: int, length: int) -> Int[np.ndarray, "rows length"]:
        """One sequence to a row, then empty rows."""
        row, column = np.nonzero(np.arange(length) < self.lengths[:, None])
        ids = np.full((rows, length), PADDING, np.int32)
        ids[row, column] = self.tokens[self.starts[row] + column]
        return ids


@dataclass(frozen=True)
class Examples:
    source: Sequences
    target: Sequences

    def __len__(self) -> int:
        return len(self.source)

    @property
    def lengths(self) -> Int[np.ndarray, " examples"]:
        return np.maximum(self.source.lengths, self.target.lengths)

    def select(self, indices: Indices) -> "Examples":
        return Examples(self.source.select(indices), self.target.select(indices))

    def thinned(self, limit: int | None) -> "Examples":
        """At most `limit` examples, evenly spaced."""
        if limit is None or len(self) <= limit:
            return self
        return self.select(np.arange(limit) * len(self) // limit)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for side in (self.source, self.target):
            for array in (side.tokens, side.starts, side.lengths):
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
