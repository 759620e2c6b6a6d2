"""Language modelling: each line of a text file is one string, unless there is a block size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sut.config import Config
from sut.data.blocks import after_start_token
from sut.data.corpus import Place, TextPair, Written
from sut.data.documents import numbered_lines
from sut.data.examples import Examples
from sut.data.preparation import Preparation
from sut.data.table_files import has_records
from sut.tasks.description import Description
from sut.tasks.interface import Task
from sut.tasks.language_model import LanguageModelTask, perplexity
from sut.tasks.running_text import RunningTextTask
from sut.tasks.text_task import FILE_KEYS, TEXT_KEYS


@dataclass(frozen=True)
class _Lines:
    """Each line is paired with itself, so that it is prepared as parallel text is."""

    files: Sequence[Path]
    field: str | None

    def __iter__(self) -> Iterator[TextPair]:
        return ((x, x) for path in self.files for _, x in numbered_lines(path, self.field))

    def places(self, side: int) -> Iterator[Place]:
        return ((path, n) for path in self.files for n, _ in numbered_lines(path, self.field))


class LanguageTask(LanguageModelTask):
    """An input is a prompt, and its output is the rest of the line."""

    metric = "perplexity"
    layouts = ("decoder",)
    stored_files = RunningTextTask.stored_files
    data_keys = (*FILE_KEYS, "block_size", "text_field", *TEXT_KEYS)

    @classmethod
    def build(cls, config: Config, stored: Path | None) -> Task:
        return (RunningTextTask if config.data.block_size else cls)(config, stored)

    def read(self, split: str) -> Written:
        return _Lines(self.files(split, "a text file"), self.text_field)

    def examples(self, split: str) -> Examples:
        return after_start_token(super().examples(split).target, self.vocabulary.start)

    def encode(self, line: str) -> list[int]:
        return [self.vocabulary.start, *self.encode_target(line)[:-1]]

    def score_likelihood(
        self, log_probability: float, tokens: int, lines: Sequence[str]
    ) -> dict[str, Any]:
        return {"perplexity": perplexity(self.code_length(log_probability, lines), tokens)}

    @cached_property
    def _preparation(self) -> Preparation:
        corpus = self.training_corpus()
        field = self.text_field if any(map(has_records, corpus.files)) else None
        return Preparation(corpus, self.config, text_field=field, **self._cache_inputs)

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="Language modelling",
            summary="Predict each token of a text from those before it. A perplexity of n is as "
            "unsure as an even choice among n tokens.",
        )
