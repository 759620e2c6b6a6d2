"""Classification: from one or two texts in a user's table to a label."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from sut.config import Config
from sut.data.table_cache import MAX_LABELS
from sut.data.vocabulary import spaced
from sut.errors import UserError, quote
from sut.model import VocabSpec
from sut.system.text import composed
from sut.tasks.description import Description
from sut.tasks.interface import HeldOut
from sut.tasks.labels import LabellingTask


class ClassificationTask(LabellingTask):
    """The model sees `<s> text </s>`, or `<s> first </s> second </s>`, and answers at `<s>`."""

    layouts = ("classifier",)
    has_separator = gives_probabilities = True

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        if (fields := config.data.input_field or "").count(",") > 1:
            raise ValueError(f"data.input_field={fields} names over two columns. Give one or two")

    def __init__(self, config: Config, stored: Path | None) -> None:
        super().__init__(config, stored)
        name = config.model.pair_encoder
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
    def symbols(self) -> VocabSpec:  # type: ignore[override]
        if self._texts == 1 and (name := self._model.pair_encoder) != "joint":
            raise UserError(
                f"model.pair_encoder={name} needs two texts. Name both columns in "
                "data.input_field, or set it to joint."
            )
        classes = len(self.labels) if self._known or self.config.train else 2
        text = super().symbols
        return VocabSpec(text.size, text.start, separator=text.end, classes=classes)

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
        return [self._required_number(composed(spaced(line)))]

    def encode_pairs(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[list[int]]]:
        sides = map(self.vocabulary.encode, zip(*map(self._parts, sources), strict=True))
        inputs = [[self.vocabulary.start, *chain(*texts)] for texts in zip(*sides, strict=True)]
        labels = {label: self.encode_target(label) for label in dict.fromkeys(targets)}
        return [inputs, [labels[label] for label in targets]]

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

    def _count_labels(self) -> Counter[str]:
        counts, corpus = Counter[str](), self._tables
        for label, count in corpus.summary.targets.items():
            counts[composed(spaced(label))] += count
        if len(corpus.summary.targets) > MAX_LABELS:
            raise UserError(
                f"{corpus.files[0]} has over {MAX_LABELS:,} labels, such as {quote(label)}. "
                "Set data.input_field and data.target_field to the right columns."
            )
        return counts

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
