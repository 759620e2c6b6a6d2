"""Tagging: from a text in a user's table to a label for each of its tokens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from operator import eq
from pathlib import Path
from typing import Any, ClassVar

from sut.config import Config
from sut.data.examples import Examples, Sequences
from sut.data.table_cache import MAX_LABELS
from sut.errors import LineError, UserError, quote
from sut.model import VocabSpec
from sut.system.text import composed
from sut.tasks.description import WORD_TYPES, Description, Verdict
from sut.tasks.interface import HeldOut
from sut.tasks.labels import LabellingTask

_OF_SUBWORDS = ("vocabulary", "start_token", "end_token", "padded_vocabulary_size")


class TaggingTask(LabellingTask):
    """Tokens and labels are words with spaces between them or, with `char`, characters."""

    layouts = ("tagger",)
    data_keys: ClassVar[Sequence[str]] = tuple(
        key for key in LabellingTask.data_keys if key not in _OF_SUBWORDS
    )
    streams = False

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        if (name := config.data.tokenizer) not in (None, "word", "char"):
            raise ValueError(
                f"data.tokenizer={name} would cut a word into several tokens, with one label for "
                "them all. Set it to word or char"
            )

    def __init__(self, config: Config, stored: Path | None) -> None:
        data = config.data.model_copy(update={"tokenizer": config.data.tokenizer or "word"})
        super().__init__(config.model_copy(update={"data": data}), stored)

    @property
    def metrics(self) -> dict[str, int]:
        return {"accuracy": 1, "token_accuracy": 1}

    @cached_property
    def symbols(self) -> VocabSpec:  # type: ignore[override]
        classes = len(self.labels) if self._known or self.config.train else 2
        return VocabSpec(super().symbols.size, classes=classes)

    def prepare(self) -> dict[str, Any]:
        return super().prepare() | {"labels": self.labels}

    def held_out(self, split: str) -> HeldOut:
        """The references have each label as training spelt it."""
        found, targets = super().held_out(split), self._encoded_pairs(split).target
        return found._replace(references=[self.decode([*targets[n]]) for n in range(len(targets))])

    def encode(self, line: str) -> list[int]:
        return self.within_limit(line, self.vocabulary.encode_running(line))

    def encode_target(self, line: str) -> list[int]:
        return list(map(self._required_number, self._split(line)))

    def encode_pairs(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[list[int]]]:
        inputs = list(map(self.vocabulary.encode_running, sources))
        answers = list(map(self.encode_target, targets))
        for source, tokens, labels in zip(sources, inputs, answers, strict=True):
            if len(tokens) != len(labels):
                raise UserError(
                    f"{quote(source)} has {len(tokens)} {self._unit}s and {len(labels)} labels. "
                    f"Give one label for each {self._unit}, or change data.tokenizer."
                )
        return [inputs, answers]

    def decode(self, ids: Sequence[int]) -> str:
        return (" " if self._unit == "word" else "").join(self.labels[number] for number in ids)

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        given, right = (list(map(self._split, lines)) for lines in (outputs, references))
        hits = sum(sum(map(eq, a, b)) for a, b in zip(given, right, strict=True))
        return {
            "accuracy": sum(map(eq, given, right)) / len(right),
            "token_accuracy": hits / max(sum(map(len, right)), 1),
        }

    def judge(self, output: str, reference: str) -> Verdict:
        given, right = self._split(output), self._split(reference)
        wrong = max(len(given), len(right)) - sum(map(eq, given, right))
        return Verdict(wrong > 0, f"{wrong} of {len(right)} wrong" if wrong else "right")

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="Tagging",
            summary=f"Give each {self._unit} of a text one of {len(self.labels)} labels.",
            tokens="",
            token_types=WORD_TYPES,
            error="An answer is wrong if any of its labels is.",
        )

    @property
    def _unit(self) -> str:
        return "character" if self.config.tokenizer == "char" else "word"

    def _split(self, answer: str) -> list[str]:
        return composed(answer).split() if self._unit == "word" else list(composed(answer))

    def _count_labels(self) -> Counter[str]:
        counts = Counter(label for _, target in self._tables for label in self._split(target))
        if len(counts) > MAX_LABELS:
            raise UserError(
                f"{self._tables.files[0]} has over {MAX_LABELS:,} labels. "
                "Set data.input_field and data.target_field to the right columns."
            )
        return counts

    @cached_property
    def _training(self) -> tuple[Examples, dict[str, Any]]:
        with self._naming_the_line("train"):
            return super()._training

    def _examples(self, split: str) -> Examples:
        examples = self._encoded_pairs(split)
        if examples.lengths.max(initial=0) > self.config.max_length:
            self._encoded(split, 0, self.encode)  # It names the line.
        return examples

    def _encoded_pairs(self, split: str) -> Examples:
        pairs = list(self.corpus(split))
        with self._naming_the_line(split):
            sides = self.encode_pairs([x for x, _ in pairs], [y for _, y in pairs])
        return Examples(*map(Sequences.of, sides))

    @contextmanager
    def _naming_the_line(self, split: str) -> Iterator[None]:
        """Rows are encoded many at once. Only a fault is worth a pass to find its line."""
        _ = self.symbols  # A fault in the vocabulary or the labels is no line's.
        try:
            yield
        except LineError:
            raise
        except UserError:
            for number, (source, target) in enumerate(self.corpus(split)):
                try:
                    self.encode_pairs([source], [target])
                except UserError as error:
                    raise self._fault(split, 0, number, error) from error
            raise
