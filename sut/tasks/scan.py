"""SCAN (Lake and Baroni, 2018): from a command to its actions, which are longer in the test."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from sut.config import DataConfig
from sut.config.part_settings import ScanSettings
from sut.data.corpus import Share, Written, plain_or_gzipped
from sut.data.examples import Examples
from sut.data.provenance import Keys
from sut.data.subword_vocabulary import Pieces
from sut.errors import UserError
from sut.tasks.description import Description
from sut.tasks.seq2seq import Seq2SeqTask
from sut.tasks.text_task import TEXT_KEYS


class ScanTask(Seq2SeqTask):
    """`data.path` holds `train.tsv`, `valid.tsv` and `test.tsv`, plain or gzipped."""

    PIECES: ClassVar[Pieces] = "word"
    data_keys: ClassVar[Sequence[str]] = ("path", *TEXT_KEYS)
    has_test_data = True

    Settings = ScanSettings

    @classmethod
    def data_files(cls, data: DataConfig) -> Iterator[str]:
        for split in ("train", "valid", "test") if data.path else ():
            yield from (f"{data.path}/{split}.tsv{suffix}" for suffix in ("", ".gz"))

    def files(self, split: str, kind: str) -> list[Path]:
        if not self.config.path:
            raise UserError(
                "data.path is not set. Set it to a folder with SCAN's train.tsv, valid.tsv and "
                "test.tsv."
            )
        return [plain_or_gzipped(f"{self.config.path}/{split}.tsv")]

    def corpus(self, split: str) -> Written:
        """With a cutoff, `valid` is the training pairs that have more actions than that."""
        if split == "test" or self._cutoff is None:
            return self.read(split)
        corpus = self.read("train")
        is_long = np.array([len(actions.split()) > self._cutoff for _, actions in corpus], bool)
        if not (taken := is_long == (split == "valid")).any():
            raise UserError(
                f"data.scan.cutoff={self._cutoff} leaves the {split} split empty. "
                f"{'Lower' if split == 'valid' else 'Raise'} it."
            )
        return Share(corpus, taken)

    def training_keys(self, examples: Examples | None) -> Keys:
        return self.input_keys(command for command, _ in self.corpus("train"))

    def describe(self) -> Description:
        summary = "Write the actions that a command asks for. Only an exact match counts as right."
        splits = {"valid": f"over {self._cutoff} actions"} if self._cutoff else {}
        return replace(super().describe(), title="SCAN", summary=summary, splits=splits)

    @property
    def _cutoff(self) -> int | None:
        return self.config.settings_of(type(self)).cutoff

    @property
    def _cache_inputs(self) -> dict[str, Any]:
        return super()._cache_inputs | {"cutoff": self._cutoff}
