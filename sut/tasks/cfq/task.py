"""The CFQ task: trained on grouped queries, and scored by exact match on restored ones."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sut.config import DataConfig
from sut.config.part_settings import CfqSettings
from sut.data.batching import Batch
from sut.data.cache import cached
from sut.data.corpus import (
    Corpus,
    TabbedFile,
    TextPair,
    Written,
    holds_pairs,
    plain_or_gzipped,
    store_pairs,
    stored_pairs,
)
from sut.data.digests import digest
from sut.data.provenance import Keys
from sut.errors import UserError, quote
from sut.system.remote import local_copy
from sut.tasks import published
from sut.tasks.augmentation import rename
from sut.tasks.cfq.archive import read_archive
from sut.tasks.cfq.queries import group, is_query, spell_query, spell_question, ungroup, with_commas
from sut.tasks.description import Description, Published
from sut.tasks.interface import HeldOut
from sut.tasks.text_task import PAIR_KEYS, TextTask

_ENTITIES = [f"M{number}" for number in range(10)]
_TOKEN_TYPES = {
    "end": "</s>",
    "entity": r"▁M\d",
    "variable": r"▁\?x\d",
    "keyword": r"▁(SELECT|DISTINCT|WHERE|FILTER|count.*)",
    "relation, type": r"▁\S*\w[.:]\w.*",
    "punctuation": r"[\W_]+",
    "word": ".*",
}


class CfqTask(TextTask):
    PIECES = "word"
    ranked_by = "accuracy"
    data_keys = ("path", "split", "augment", *PAIR_KEYS)
    has_test_data = True
    streams = False  # A whole query is rewritten.
    split_names = ("mcd1", "mcd2", "mcd3")

    Settings = CfqSettings

    @classmethod
    def data_files(cls, data: DataConfig) -> Iterator[str]:
        yield from super().data_files(data)
        for split in (".", *cls.split_names) if data.path else ():
            yield from (f"{data.path}/{split}/{part}.tsv" for part in ("train", "dev", "test"))

    def read(self, split: str) -> Written:
        name = self.config.split or "mcd1"
        if self.config.path is None:
            return self._from_tensorflow_datasets(f"cfq/{name}", split, ("question", "query"))
        path = local_copy(self.config.path)
        if path.is_file():
            return self._from_archive(path, name, split)
        if (path / name).is_dir():
            path /= name
        elif self.config.split not in (None, path.name):  # Never pass off one split as another.
            raise UserError(
                f"data.split is {name}, but {path} neither has that name nor holds a folder of it. "
                "Correct data.path, or leave data.split unset."
            )
        return TabbedFile(plain_or_gzipped(path / f"{'dev' if split == 'valid' else split}.tsv"))

    def training_corpus(self) -> Corpus:
        return _Grouped(super().training_corpus(), self._commas)

    def prepare(self) -> dict[str, Any]:
        if self.config.augment and len(self._entities) < 2:
            raise UserError(
                "data.augment renames the entities M0 to M9, which are not single tokens in this "
                "vocabulary. Set data.tokenizer=word, or data.augment=false."
            )
        return super().prepare()

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Rename the entities, whose numbers would otherwise give away a question's structure."""
        return rename(batch, [[x] for x in self._entities], rng) if self.config.augment else batch

    def held_out(self, split: str) -> HeldOut:
        for _ in _Grouped(self.corpus(split), self._commas):
            pass  # Refuses a header, which would otherwise count as an example.
        return super().held_out(split)

    def encode(self, line: str) -> list[int]:
        return super().encode(spell_question(self.normalised(line)))

    def input_keys(self, inputs: Iterable[str]) -> Keys:
        return super().input_keys(map(spell_question, inputs))

    def as_target(self, reference: str) -> str:
        return _grouped(self.normalised(reference), self._commas)

    def decode(self, ids: Sequence[int]) -> str:
        query = super().decode(ids)
        return ungroup(query if self._commas else with_commas(query))

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        pairs = zip(map(self.normalised, outputs), map(self.normalised, references), strict=True)
        right = sum(ungroup(spell_query(a)) == ungroup(spell_query(b)) for a, b in pairs)
        return {"accuracy": right / len(references)}

    def describe(self) -> Description:
        return Description(
            title="Compositional Freebase Questions",
            summary="Write the SPARQL query for an English question. The held-out questions "
            "combine the parts of the training ones in new ways, and only an exact match counts.",
            tokens="▁ begins a word. The model writes a shorter query than the output shown, in "
            "which clauses with parts in common are merged into lists.",
            token_types=_TOKEN_TYPES,
        )

    def published(self, split: str) -> Published | None:
        path = Path(self.config.path or "mcd1")
        name = "mcd1" if path.is_file() or (path / "mcd1").is_dir() else path.name
        return published.CFQ.get(self.config.split or name) if split == "test" else None

    @property
    def _commas(self) -> bool:
        return self.config.settings_of(type(self)).commas

    @property
    def _cache_inputs(self) -> dict[str, Any]:
        return super()._cache_inputs | {"queries": None if self._commas else "without commas"}

    @cached_property
    def _entities(self) -> list[int]:
        words = (ids[:-1] for ids in self.vocabulary.encode(_ENTITIES))
        return [ids[0] for ids in words if len(ids) == 1 and ids[0] != self.vocabulary.unknown]

    def _from_archive(self, path: Path, name: str, split: str) -> Written:
        def build(folder: Path) -> None:
            for part, pairs in read_archive(path, name).items():
                store_pairs(folder / part, pairs)

        inputs = {"archive": digest(path), "split": name}
        folder = cached(self.config, "text", inputs, build, lambda f: holds_pairs(f / split))
        return stored_pairs(folder / split)


@dataclass(frozen=True)
class _Grouped:
    corpus: Corpus
    commas: bool

    @property
    def files(self) -> Sequence[Path]:
        return self.corpus.files

    def __iter__(self) -> Iterator[TextPair]:
        for number, (question, query) in enumerate(self.corpus, start=1):
            try:
                yield spell_question(question), _grouped(query, self.commas)
            except UserError as error:
                raise UserError(f"{self.files[-1]}, pair {number}: {error}") from error


def _grouped(text: str, commas: bool) -> str:
    if not is_query(query := spell_query(text)):
        raise UserError(
            f"{quote(text)} is not a query of the form SELECT ... {{ ... }}. "
            "Correct it, or remove the line if it is a header."
        )
    grouped = group(query)
    if commas:
        return grouped
    if with_commas(short := grouped.replace(" , ", " ")) != grouped:
        raise UserError(
            f"{quote(text)} would be ambiguous without commas, since its entities and variables "
            "are not named as CFQ's are. Set data.cfq.commas=true."
        )
    return short
