"""Language modelling: each line of a text file is one string, unless there is a block size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sut.config import Config
from sut.data.corpus import Place, TextPair, Written, filled_lines
from sut.data.examples import Examples, Sequences
from sut.data.vocabulary import START
from sut.errors import UserError
from sut.system.text import read_lines
from sut.tasks.code_length import CodeLength, perplexity
from sut.tasks.description import Description
from sut.tasks.interface import Task
from sut.tasks.running_text import RunningTextTask
from sut.tasks.text_task import FILE_KEYS, TEXT_KEYS, TextTask


@dataclass(frozen=True)
class _Lines:
    """Each line is paired with itself, so that it is prepared as parallel text is."""

    files: Sequence[Path]

    def __iter__(self) -> Iterator[TextPair]:
        return ((line, line) for path in self.files for line in read_lines(path) if line.strip())

    def places(self, side: int) -> Iterator[Place]:
        return filled_lines(self.files)


class LanguageTask(TextTask):
    """An input is a prompt, and its output is the rest of the line."""

    PIECES = "bpe"
    metric = "perplexity"
    scored_by_likelihood = True
    points_per_unit = -1
    layouts = ("decoder",)
    data_keys = (*FILE_KEYS, "block_size", *TEXT_KEYS)
    settled_keys = ("block_size", *TextTask.settled_keys)

    @classmethod
    def build(cls, config: Config, stored: Path | None) -> Task:
        return (RunningTextTask if config.data.block_size else cls)(config, stored)

    def read(self, split: str) -> Written:
        return _Lines(self.files(split, "a text file"))

    def examples(self, split: str) -> Examples:
        lines = super().examples(split).target
        ones = np.ones(len(lines), np.int64)
        return Examples(Sequences(np.array([START], np.int32), 0 * ones, ones), lines)

    def encode(self, line: str) -> list[int]:
        return [START, *self.encode_target(line)[:-1]]

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        raise UserError("perplexity needs the model, and not its outputs. Leave out --hypotheses.")

    def score_likelihood(
        self, log_probability: float, tokens: int, lines: Sequence[str]
    ) -> dict[str, Any]:
        return {"perplexity": perplexity(self._code_length.bits(log_probability, lines), tokens)}

    @cached_property
    def _code_length(self) -> CodeLength:
        return CodeLength(self.vocabulary)

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="Language modelling",
            summary="Predict each token of a text from those before it. A perplexity of n is as "
            "unsure as an even choice among n tokens.",
        )
