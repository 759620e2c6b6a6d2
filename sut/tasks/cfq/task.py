"""The CFQ task: trained on grouped queries, and scored by exact match on restored ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from sut.data.cache import cached
from sut.data.parallel import (
    Corpus,
    TabbedFile,
    TextPair,
    digest,
    plain_or_gzipped,
    store_pairs,
    stored_pairs,
)
from sut.errors import UserError, quote
from sut.tasks.cfq.archive import read_archive
from sut.tasks.cfq.queries import group, is_query, spell_query, spell_question, ungroup
from sut.tasks.interface import HeldOut
from sut.tasks.text_task import TextTask


class CfqTask(TextTask):
    PIECES = "word"
    metric = "accuracy"
    ranked_by: Literal["accuracy", "loss"] = "accuracy"

    def corpus(self, split: str) -> Corpus:
        name = self.config.split or "mcd1"
        if self.config.path is None:
            return self._from_tensorflow_datasets(f"cfq/{name}", split, ("question", "query"))
        path = Path(self.config.path)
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
        return _Grouped(self.corpus("train"))

    def held_out(self, split: str) -> HeldOut:
        for _ in _Grouped(self.corpus(split)):
            pass  # Refuses a header, which would otherwise count as an example.
        return super().held_out(split)

    def encode(self, line: str) -> list[int]:
        return super().encode(spell_question(line))

    def encode_target(self, line: str) -> list[int]:
        return super().encode_target(_grouped(line))

    def decode(self, ids: Sequence[int]) -> str:
        return ungroup(super().decode(ids))

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        pairs = zip(outputs, references, strict=True)
        right = sum(ungroup(spell_query(a)) == ungroup(spell_query(b)) for a, b in pairs)
        return {"accuracy": right / len(references)}

    def _from_archive(self, path: Path, name: str, split: str) -> Corpus:
        def build(folder: Path) -> None:
            for part, pairs in read_archive(path, name).items():
                store_pairs(folder / part, pairs)

        inputs = {"archive": digest(path), "split": name}
        return stored_pairs(cached(self.config, "text", inputs, build) / split)


@dataclass(frozen=True)
class _Grouped:
    corpus: Corpus

    @property
    def files(self) -> Sequence[Path]:
        return self.corpus.files

    def __iter__(self) -> Iterator[TextPair]:
        for number, (question, query) in enumerate(self.corpus, start=1):
            try:
                yield spell_question(question), _grouped(query)
            except UserError as error:
                raise UserError(f"{self.files[-1]}, pair {number}: {error}") from error


def _grouped(text: str) -> str:
    if not is_query(query := spell_query(text)):
        raise UserError(
            f"{quote(text)} is not a query of the form SELECT ... {{ ... }}. "
            "Correct it, or remove the line if it is a header."
        )
    return group(query)
