"""Classification: from one or two texts in a user's table to a label."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from jaxtyping import Bool
from pydantic import BaseModel

from sut.config import Config
from sut.data.table_cache import MAX_LABELS
from sut.data.vocabulary import read_stored, spaced
from sut.errors import UserError, quote
from sut.model import VocabSpec
from sut.system.printable import warn
from sut.system.text import composed
from sut.tasks.description import Description
from sut.tasks.interface import HeldOut, Task
from sut.tasks.seq2seq import Seq2SeqTask
from sut.tasks.text_task import TextTask

LABELS_FILE = "labels.json"


class _Labels(BaseModel):
    format_version: Literal[1] = 1
    labels: list[str]
    texts: int  # In each input.


class ClassificationTask(Seq2SeqTask):
    """The model sees `<s> text </s>`, or `<s> first </s> second </s>`, and answers at `<s>`."""

    SYMBOLIC = False
    layouts = ("classifier",)
    data_keys = tuple(key for key in Seq2SeqTask.data_keys if key != "max_ratio")
    stored_files: ClassVar[Sequence[str]] = (*TextTask.stored_files, LABELS_FILE)
    has_separator = gives_probabilities = True

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        if (fields := config.data.input_field or "").count(",") > 1:
            raise ValueError(f"data.input_field={fields} names over two columns. Give one or two")

    def __init__(self, config: Config, stored: Path | None) -> None:
        super().__init__(config, stored)
        self._stored, name = stored, config.model.pair_encoder
        is_divided = config.model.segment_embedding or name != "joint"
        if is_divided and self._given and self._given.start == self._given.end:
            raise UserError(
                "model.segment_embedding and model.pair_encoder need a start token that differs "
                "from the end token. Set data.start_token to another special token."
            )

    @property
    def metrics(self) -> dict[str, int]:
        return {"accuracy": 1, "macro_f1": 1}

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

    @cached_property
    def symbols(self) -> VocabSpec:  # type: ignore[override]
        if self._texts == 1 and (name := self._model.pair_encoder) != "joint":
            raise UserError(
                f"model.pair_encoder={name} needs two texts. Name both columns in "
                "data.input_field, or set it to joint."
            )
        classes = len(self.labels) if self._known or self.config.train else 2
        text = super().symbols
        return VocabSpec(text.size, text.start, separator=text.end, classes=classes)

    def start_from(self, origin: Task) -> int:
        """For fine-tuning: the origin's labels keep their numbers, and any others follow them.

        Returns how many are kept. Data that has none of them is another problem, and keeps none.
        """
        self._known = None
        if not isinstance(origin, ClassificationTask):
            return 0
        found = sorted(filter(None, self._count_labels())) if self.config.train else []
        new = [x for x in found if origin._number(x) is None]
        if len(new) == len(found) > 1:
            return 0
        if new:
            warn(f"the model gains labels that it did not have: {quote(', '.join(new))}")
        self._known = _Labels(labels=origin.labels + new, texts=origin._texts)
        return len(origin.labels)

    def prepare(self) -> dict[str, Any]:
        counted = self._tables.summary.targets
        # Only a fault is worth a pass over the rows, to find its line.
        if set(counted) - set(self.labels) or self._texts != max(len(self._fields), 1):
            for number, (text, label) in enumerate(self.corpus("train")):
                try:
                    self._parts(text), self.encode_target(label)
                except UserError as error:
                    raise self._fault("train", 1, number, error) from error
        return super().prepare() | {"labels": self.labels}

    def store(self, folder: Path) -> None:
        super().store(folder)
        stored = _Labels(labels=self.labels, texts=self._texts)
        (folder / LABELS_FILE).write_text(stored.model_dump_json(), encoding="utf-8")

    def held_out(self, split: str) -> HeldOut:
        answers = self._encoded(split, 1, self.encode_target).tokens
        return super().held_out(split)._replace(references=[self.labels[n] for n in answers])

    def encode(self, line: str) -> list[int]:
        ids = [
            self.vocabulary.start,
            *chain(*self.vocabulary.encode(self._parts(line))),
        ]
        return self.within_limit(line, ids)

    def encode_target(self, line: str) -> list[int]:
        label = composed(spaced(line))
        if (number := self._number(label)) is None:
            fault = f"{quote(label)} is not a label of training" if label else "the label is empty"
            raise UserError(f"{fault}. Use one of: {quote(', '.join(self.labels))}.")
        return [number]

    def encode_pairs(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[list[int]]]:
        sides = map(self.vocabulary.encode, zip(*map(self._parts, sources), strict=True))
        inputs = [[self.vocabulary.start, *chain(*texts)] for texts in zip(*sides, strict=True)]
        labels = {label: self.encode_target(label) for label in dict.fromkeys(targets)}
        return [inputs, [labels[label] for label in targets]]

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        return np.ones(len(self.labels), bool)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.labels[number] for number in ids)

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        """Macro-F1 is the mean over the labels that are given or right, as in scikit-learn."""
        given, right = ([composed(spaced(x)) for x in lines] for lines in (outputs, references))
        hits = Counter(a for a, b in zip(given, right, strict=True) if a == b)
        f1 = [2 * hits[label] / count for label, count in Counter(given + right).items()]
        return {"accuracy": hits.total() / len(right), "macro_f1": sum(f1) / len(f1)}

    def describe(self) -> Description:
        what = "a text" if self._texts == 1 else "a pair of texts"
        summary = f"Give {what} one of {len(self.labels)} labels."
        tokens = "▁ begins a word. The answer is read at <s>, and </s> ends a text."
        return replace(super().describe(), title="Classification", summary=summary, tokens=tokens)

    @cached_property
    def _known(self) -> _Labels | None:
        return read_stored(_Labels, self._stored / LABELS_FILE) if self._stored else None

    @property
    def _texts(self) -> int:
        return self._known.texts if self._known else max(len(self._fields), 1)

    def _count_labels(self) -> Counter[str]:
        counts, corpus = Counter[str](), self._tables  # With any share that is held out of it.
        for label, count in corpus.summary.targets.items():
            counts[composed(spaced(label))] += count
        if len(corpus.summary.targets) > MAX_LABELS:
            raise UserError(
                f"{corpus.files[0]} has over {MAX_LABELS:,} labels, such as {quote(label)}. "
                "Set data.input_field and data.target_field to the right columns."
            )
        return counts

    def _number(self, label: str) -> int | None:
        return self._numbers.get(label, self._numbers.get(label.casefold()))

    def _parts(self, line: str) -> list[str]:
        if self._texts == 1:
            return [line]
        if len(texts := line.split("\t")) != 2:
            raise UserError(
                f"{quote(line)} is not two texts. Put a tab between them or, for a table, name "
                "both columns in data.input_field."
            )
        return texts

    @property
    def _fields(self) -> list[str]:
        return [x.strip() for x in (self.config.input_field or "").split(",") if x.strip()]

    @property
    def _reading(self) -> dict[str, Any]:
        return super()._reading | {"labels": self.labels, "texts": self._texts}

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """In any letter case too, unless that alone tells two labels apart."""
        folded = Counter(map(str.casefold, self.labels))
        loose = {x.casefold(): n for n, x in enumerate(self.labels) if folded[x.casefold()] == 1}
        return loose | {label: number for number, label in enumerate(self.labels)}
