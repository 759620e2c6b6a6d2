"""What classification and tagging share: answers from the labels that training had."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from jaxtyping import Bool
from pydantic import BaseModel

from sut.config import Config
from sut.data.vocabulary import read_stored
from sut.errors import UserError, quote
from sut.system.printable import warn
from sut.tasks.interface import Task
from sut.tasks.seq2seq import Seq2SeqTask
from sut.tasks.text_task import TextTask

LABELS_FILE = "labels.json"


class _Labels(BaseModel):
    format_version: Literal[1] = 1
    labels: list[str]
    texts: int  # In each input.


class LabellingTask(Seq2SeqTask):
    """A subclass gives `_count_labels`, and encodes its inputs and targets."""

    SYMBOLIC = False
    data_keys: ClassVar[Sequence[str]] = tuple(
        key for key in Seq2SeqTask.data_keys if key != "max_ratio"
    )
    stored_files: ClassVar[Sequence[str]] = (*TextTask.stored_files, LABELS_FILE)

    def __init__(self, config: Config, stored: Path | None) -> None:
        super().__init__(config, stored)
        self._stored = stored

    @cached_property
    def labels(self) -> list[str]:
        """Those of training, in order."""
        if self._known:
            return self._known.labels
        counts = self._count_labels()
        labels = sorted(filter(None, counts))
        if len(labels) < 2:
            raise UserError(
                f"{self._tables.files[0]} has fewer than two labels. Check its columns."
            )
        spellings = Counter(map(str.casefold, labels))
        if alike := [label for label in labels if spellings[label.casefold()] > 1]:
            warn(f"labels such as {quote(alike[0])} differ only in case, and count as different")
        if len(labels) > 20 and 2 * len(labels) > counts.total():
            warn(
                "most rows have a label of their own. Check data.input_field and data.target_field"
            )
        return labels

    def start_from(self, origin: Task) -> int:
        """For fine-tuning: the origin's labels keep their numbers, and any others follow them.

        Returns how many are kept. Data that has none of them is another problem, and keeps none.
        """
        self._known = None
        if not isinstance(origin, LabellingTask):
            return 0
        found = sorted(filter(None, self._count_labels())) if self.config.train else []
        new = [x for x in found if origin._number(x) is None]
        if len(new) == len(found) > 1:
            return 0
        if new:
            warn(f"the model gains labels that it did not have: {quote(', '.join(new))}")
        self._known = _Labels(labels=origin.labels + new, texts=origin._texts)
        return len(origin.labels)

    def store(self, folder: Path) -> None:
        super().store(folder)
        stored = _Labels(labels=self.labels, texts=self._texts)
        (folder / LABELS_FILE).write_text(stored.model_dump_json(), encoding="utf-8")

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        return np.ones(len(self.labels), bool)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.labels[number] for number in ids)

    @cached_property
    def _known(self) -> _Labels | None:
        return read_stored(_Labels, self._stored / LABELS_FILE) if self._stored else None

    @property
    def _texts(self) -> int:
        return self._known.texts if self._known else max(len(self._fields), 1)

    def _count_labels(self) -> Counter[str]:
        """In the training files, with any share that is held out of them."""
        raise NotImplementedError

    def _number(self, label: str) -> int | None:
        return self._numbers.get(label, self._numbers.get(label.casefold()))

    def _required_number(self, label: str) -> int:
        if (number := self._number(label)) is None:
            fault = f"{quote(label)} is not a label of training" if label else "the label is empty"
            raise UserError(f"{fault}. Use one of: {quote(', '.join(self.labels))}.")
        return number

    @property
    def _cache_inputs(self) -> dict[str, Any]:
        return super()._cache_inputs | {"labels": self.labels, "texts": self._texts}

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """In any letter case too, unless that alone tells two labels apart."""
        folded = Counter(map(str.casefold, self.labels))
        loose = {x.casefold(): n for n, x in enumerate(self.labels) if folded[x.casefold()] == 1}
        return loose | {label: number for number, label in enumerate(self.labels)}
