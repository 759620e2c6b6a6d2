"""The Sudoku task, on files in the layout of Sudoku-Extreme (Wang et al., 2025)."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from jaxtyping import Shaped

from sut.config import Config, DataConfig
from sut.config.part_settings import SudokuSettings
from sut.data.batching import Batch
from sut.data.corpus import Share, Written, plain_or_gzipped
from sut.data.provenance import Keys, Layout
from sut.data.tables import Table
from sut.data.word_vocabulary import WordVocabulary
from sut.errors import UserError
from sut.model import PADDING, VocabSpec
from sut.system.remote import exists
from sut.tasks.description import Board, Description, Difficulty
from sut.tasks.seq2seq import TABLE_KEYS
from sut.tasks.sudoku.grids import eased, read_grids, read_solutions, shuffled
from sut.tasks.tagging import TaggingTask

DIGITS = "123456789"
VALID_FRACTION = 0.01  # Of `train.csv`, in a folder that has no `valid.csv`.
MAX_SOURCES = 20
_VOCABULARY = WordVocabulary.train([f".{DIGITS}"], 100, "char", running=True)
(_BLANK,) = _VOCABULARY.encode_running(".")  # The digits follow it.
_SPLITS = ("train", "valid", "test")


class SudokuTask(TaggingTask):
    """`data.path` holds `train.csv`, `test.csv` and perhaps `valid.csv`, plain or gzipped.

    Each value of the test file's `source` column is a split too.
    """

    data_keys: ClassVar[Sequence[str]] = ("path", "valid_fraction", "augment", "cache", *TABLE_KEYS)
    free_settings = ("extra_givens",)
    labels = list(DIGITS)  # noqa: RUF012
    symbols = VocabSpec(len(_VOCABULARY), classes=len(DIGITS))

    Settings = SudokuSettings

    def __init__(self, config: Config, stored: Path | None) -> None:
        columns = {"input_field": "question", "target_field": "answer"}
        keys = {key: getattr(config.data, key) or usual for key, usual in columns.items()}
        data = config.data.model_copy(update=keys | {"tokenizer": "char"})
        super().__init__(config.model_copy(update={"data": data}), stored)
        self._given = _VOCABULARY

    @classmethod
    def data_files(cls, data: DataConfig) -> Iterator[str]:
        for split in _SPLITS if data.path else ():
            yield from _file_names(data, split)

    @cached_property
    def test_splits(self) -> dict[str, str]:  # type: ignore[override]
        sources = [
            name
            for name in sorted(set(self._sources.tolist()))
            if re.fullmatch(r"\w[\w+.-]{0,59}", name) and name not in _SPLITS
        ]
        parts = sources if 1 < len(sources) <= MAX_SOURCES else []
        return {"test": ""} | dict.fromkeys(parts, "part of test")

    @property
    def valid_fraction(self) -> float | None:
        if not self.config.path or any(map(exists, _file_names(self.config, "valid"))):
            return None
        return self.config.valid_fraction or VALID_FRACTION

    def files(self, split: str, kind: str) -> list[Path]:
        if not self.config.path:
            raise UserError(
                "data.path is not set. Set it to a folder with train.csv and test.csv, whose "
                "columns include question and answer."
            )
        return [plain_or_gzipped(f"{self.config.path}/{split}.csv")]

    def corpus(self, split: str) -> Written:
        if split in _SPLITS:
            return super().corpus(split)
        return Share(self.read("test"), self._sources == split)

    def input_keys(self, inputs: Iterable[str]) -> Keys:
        return super().input_keys("".join(self._split(x)).replace("0", ".") for x in inputs)

    def encode(self, line: str) -> list[int]:
        return (read_grids([line])[0] + _BLANK).tolist()

    def encode_target(self, line: str) -> list[int]:
        return (read_solutions([line])[0] - 1).tolist()

    def encode_pairs(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[list[int]]]:
        puzzles = read_grids(sources)
        return [(puzzles + _BLANK).tolist(), (read_solutions(targets, puzzles) - 1).tolist()]

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        is_real = batch.source != PADDING
        puzzles, solutions = is_real * (batch.source - _BLANK), batch.target + 1
        if self.config.augment:
            puzzles, solutions = shuffled(puzzles, solutions, rng)
        puzzles = eased(puzzles, solutions, self.config.settings_of(type(self)).extra_givens, rng)
        sides = (puzzles + _BLANK, solutions - 1)
        return Batch(*(np.where(is_real, ids, PADDING).astype(np.int32) for ids in sides))

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="Sudoku",
            summary="Fill a 9 × 9 grid, so that each row, column and box has the digits 1 to 9.",
            tokens="Each cell is a token, row by row, and . is a blank.",
            token_types={"blank": r"\.", "given": r"\d"},
            error="A grid is wrong if any of its cells is.",
            difficulty=Difficulty("blanks", lambda line: int((read_grids([line]) == 0).sum())),
            board=Board(columns=9, box=3),
        )

    def _split(self, answer: str) -> list[str]:
        return list("".join(answer.split()))

    @cached_property
    def _sources(self) -> Shaped[np.ndarray, " puzzles"]:
        """Of the test file, if it has that column. Reading its puzzles reports any fault."""
        with suppress(UserError):
            data, layout = self.config, Layout(inputs=self._fields, target="source")
            table = Table(self.files("test", "")[0], layout, data.separator, data.quoted)
            return np.array([row.target.strip().lower() for row in table], object)
        return np.array([], object)


def _file_names(data: DataConfig, split: str) -> list[str]:
    return [f"{data.path}/{split}.csv{suffix}" for suffix in ("", ".gz")]
