"""Language modelling: each line of a text file is one string."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sut.config import DataConfig
from sut.data.examples import Examples, Sequences
from sut.data.parallel import Corpus, TextPair, plain_or_gzipped
from sut.data.text import read_lines
from sut.data.vocabulary import START
from sut.errors import UserError
from sut.tasks.text_task import TextTask


@dataclass(frozen=True)
class _Lines:
    """Each line is paired with itself, so that it is prepared as parallel text is."""

    files: Sequence[Path]

    def __iter__(self) -> Iterator[TextPair]:
        return ((line, line) for path in self.files for line in read_lines(path) if line.strip())


class LanguageTask(TextTask):
    """An input is a prompt, and its output is the rest of the line."""

    PIECES = "bpe"
    metric = "perplexity"
    ranked_by: Literal["accuracy", "loss"] = "loss"

    def __init__(self, config: DataConfig, stored: Path | None) -> None:
        super().__init__(config, stored)
        if not config.test:
            self.test_splits = {}

    def corpus(self, split: str) -> Corpus:
        if not (paths := getattr(self.config, split)):
            raise UserError(f"data.{split} is not set. Set it to the path of a text file.")
        return _Lines(
            list(map(plain_or_gzipped, paths.split(",") if split == "train" else [paths]))
        )

    def examples(self, split: str) -> Examples:
        lines = super().examples(split).target
        ones = np.ones(len(lines), np.int64)
        return Examples(Sequences(np.array([START], np.int32), 0 * ones, ones), lines)

    def encode(self, line: str) -> list[int]:
        return [START, *self.encode_target(line)[:-1]]

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        raise UserError("perplexity needs the model, and not its outputs. Leave out --hypotheses.")
