"""What the tasks that turn one text into another have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool

from sut.config import DataConfig
from sut.data.batching import Batch
from sut.data.cache import cache_root, cached
from sut.data.examples import Examples, Sequences
from sut.data.parallel import Corpus, store_pairs, stored_pairs
from sut.data.preparing import Preparation
from sut.data.tensorflow_datasets import read_split
from sut.data.text import encode_lines
from sut.data.vocabulary import END, FILE_NAME, START, Pieces, Vocabulary
from sut.errors import UserError, quote
from sut.model import Symbols
from sut.tasks.interface import HeldOut


class TextTask(ABC):
    PIECES: ClassVar[Pieces]

    def __init__(self, config: DataConfig, stored: Path | None) -> None:
        self.config = config
        self._stored = Vocabulary.read(stored) if stored else None
        self.symbols = Symbols(config.vocabulary_size, START, end=END)
        self.test_splits = {"test": ""}

    @abstractmethod
    def corpus(self, split: str) -> Corpus:
        """The pairs of `train`, `valid` or `test`, as a user writes them."""

    def training_corpus(self) -> Corpus:
        """The training pairs, as the model sees them."""
        return self.corpus("train")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self._stored or self._preparation.vocabulary(self.PIECES)

    def prepare(self) -> dict[str, Any]:
        # A fault in the held-out files must show now, and not after hours of training.
        splits = [self.held_out(split) for split in ("valid", *self.test_splits)]
        _, report = self._training
        for inputs, _, origin in splits:
            encode_lines(self.encode, inputs, origin)
        return report

    def store(self, folder: Path) -> None:
        (folder / FILE_NAME).write_bytes(self.vocabulary.model)

    def examples(self, split: str) -> Examples:
        if split == "train":
            return self._training[0]
        inputs, references, origin = self.held_out(split)
        return Examples(
            Sequences.of(encode_lines(self.encode, inputs, origin)),
            Sequences.of(encode_lines(self.encode_target, references, f"the targets of {origin}")),
        )

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        return batch

    def held_out(self, split: str) -> HeldOut:
        corpus = self.corpus(split)
        pairs = list(corpus)
        return HeldOut([s for s, _ in pairs], [t for _, t in pairs], str(corpus.files[0]))

    def encode(self, line: str) -> list[int]:
        return self._ids(line)

    def encode_target(self, line: str) -> list[int]:
        return self._ids(line)

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        return self.vocabulary.answer_tokens(self.symbols.size)

    def spell(self, ids: Sequence[int]) -> list[str]:
        return self.vocabulary.spell(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(ids)

    def _ids(self, line: str) -> list[int]:
        (ids,) = self.vocabulary.encode([line])
        if len(ids) > self.config.max_length:
            raise UserError(
                f"{quote(line)} is too long: it has {len(ids)} tokens, and data.max_length is "
                f"{self.config.max_length}. Split it or raise that limit."
            )
        return ids

    def _from_tensorflow_datasets(self, name: str, split: str, fields: tuple[str, str]) -> Corpus:
        """Copied out as plain text, so that nothing after the data step needs that library."""
        built = Path(self.config.tfds_dir or cache_root(self.config) / "tensorflow_datasets")
        archives = Path(self.config.archives) if self.config.archives else None

        def build(folder: Path) -> None:
            rows = read_split(name, split, built, archives)
            store_pairs(folder / split, ((row[fields[0]], row[fields[1]]) for row in rows))

        inputs = {"dataset": name, "split": split, "fields": fields, "built": str(built)}
        return stored_pairs(cached(self.config, "text", inputs, build) / split)

    @cached_property
    def _preparation(self) -> Preparation:
        return Preparation(self.training_corpus(), self.config)

    @cached_property
    def _training(self) -> tuple[Examples, dict[str, Any]]:
        return self._preparation.tokens(self.vocabulary)
