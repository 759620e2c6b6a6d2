"""Sequence to sequence: from one column of a user's table to another."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from sut.config import Config
from sut.data.corpus import Place, TextPair, Written
from sut.data.examples import Examples, Sequences
from sut.data.preparation import Preparation
from sut.data.provenance import Keys, Layout, Provenance
from sut.data.subword_vocabulary import Pieces
from sut.data.table_cache import CachedTables, examples_of
from sut.data.tables import Example, Table
from sut.errors import UserError
from sut.system.text import composed
from sut.tasks.description import Description
from sut.tasks.text_task import FILE_KEYS, TEXT_KEYS, TextTask

TABLE_KEYS = ("input_field", "target_field", "header", "separator", "quoted")
_KINDS = "a TSV, CSV, JSONL or Parquet file"


@dataclass(frozen=True)
class _HeldOutTable:
    files: Sequence[Path]
    rows: Sequence[tuple[Path, Example]]

    def __iter__(self) -> Iterator[TextPair]:
        return ((row.input, row.target) for _, row in self.rows)

    def places(self, side: int) -> Iterator[Place]:
        return ((path, row.line) for path, row in self.rows)


class Seq2SeqTask(TextTask):
    PIECES: ClassVar[Pieces] = "bpe"
    SYMBOLIC: ClassVar[bool] = True
    MAX_DROPPED = 0
    ranked_by = "accuracy"
    data_keys: ClassVar[Sequence[str]] = (*FILE_KEYS, *TABLE_KEYS, "max_ratio", *TEXT_KEYS)

    def __init__(self, config: Config, stored: Path | None) -> None:
        super().__init__(config, stored)
        self._held_out: dict[str, _HeldOutTable] = {}

    def read(self, split: str) -> Written:
        if split == "train":
            return self._tables
        if split not in self._held_out:
            files = self.files(split, _KINDS)
            dialect = (self.config.separator, self.config.quoted)
            tables = (Table(path, self._layout, *dialect) for path in files)
            rows = [(x.path, row) for x in tables for row in examples_of(x, self.keeps_spacing)]
            self._held_out[split] = _HeldOutTable(files, rows)
        return self._held_out[split]

    @cached_property
    def example_keys(self) -> Keys:
        return self._tables.keys

    def known_digests(self) -> dict[Path, str]:
        return dict(zip(self._tables.files, self._tables.digests, strict=True))

    def provenance_after(self, examples: Examples | None) -> Provenance:
        return super().provenance_after(examples).noting(layout=self._tables.summary.layout)

    def prepare(self) -> dict[str, Any]:
        return super().prepare() | {"tables": self._tables.summary.descriptions}

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        given, right = list(map(composed, outputs)), list(map(composed, references))
        if self.keeps_spacing:
            return {"accuracy": sum(map(str.__eq__, given, right)) / len(right)}
        return super().score(given, right)

    def describe(self) -> Description:
        summary = "Write the target text for an input text. Only an exact match counts as right."
        return replace(super().describe(), title="Sequence to sequence", summary=summary)

    def encode_pairs(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[list[int]]]:
        return [self.vocabulary.encode(sources), self.vocabulary.encode(targets)]

    @property
    def _fields(self) -> list[str]:
        return [self.config.input_field] if self.config.input_field else []

    def _examples(self, split: str) -> Examples:
        """All at once, which is far quicker. Only a row at a time can a fault be named."""
        with suppress(UserError):
            if pairs := list(self.corpus(split)):
                sides = self.encode_pairs(*zip(*pairs, strict=True))
                examples = Examples(*map(Sequences.of, sides))
                if examples.lengths.max() <= self.config.max_length:
                    return examples
        return super()._examples(split)

    def _with_keys(self, layout: Layout) -> Layout:
        """What the config sets comes first."""
        keys = {"inputs": self._fields, "target": self.config.target_field}
        chosen: dict[str, Any] = {name: value for name, value in keys.items() if value}
        if self.config.header is not None:
            chosen["header"] = self.config.header
        return layout.model_copy(update=chosen | {"is_chosen": any(keys.values())})

    @cached_property
    def _layout(self) -> Layout:
        """Decided once: when the model was trained, or else by the first training file."""
        stored = self.provenance.notes.layout
        if stored == Layout() and (self.config.train or self.config.path):
            return self._tables.summary.layout
        return self._with_keys(stored)

    @cached_property
    def _tables(self) -> CachedTables:
        asked, layout = map(self._with_keys, (Layout(), self.provenance.notes.layout))
        files = self.files("train", _KINDS)
        return CachedTables(files, self.config, asked, layout, self.keeps_spacing)

    @cached_property
    def _preparation(self) -> Preparation:
        return Preparation(
            self.training_corpus(), self.config, self._tables.digests, **self._cache_inputs
        )

    @property
    def _cache_inputs(self) -> dict[str, Any]:
        return self._tables.reading | super()._cache_inputs

    @cached_property
    def _training(self) -> tuple[Examples, dict[str, Any]]:
        locate = partial(self._place, "train")
        return self._preparation.tokens(self.vocabulary, locate, self.encode_pairs)
