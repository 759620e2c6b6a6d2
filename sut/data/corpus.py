"""Pairs of texts in files: a line in each of two files, or two cells of a line."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, zip_longest
from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import Bool

from sut.data.shards import refuse_strays, shards
from sut.errors import LineError, UserError, quote
from sut.system.files import is_remote
from sut.system.remote import exists, local_copy
from sut.system.text import composed, read_lines

TextPair = tuple[str, str]
Place = tuple[Path, int]  # A file and a line.


class Corpus(Protocol):
    @property
    def files(self) -> Sequence[Path]: ...

    def __iter__(self) -> Iterator[TextPair]: ...


class Written(Corpus, Protocol):
    """As a user wrote it."""

    def places(self, side: int) -> Iterator[Place]:
        """Where each pair's source (0) or target (1) stands."""


@dataclass(frozen=True)
class ParallelFiles:
    sides: Sequence[tuple[Path, Path]]

    @property
    def files(self) -> list[Path]:
        return [path for side in self.sides for path in side]

    def __iter__(self) -> Iterator[TextPair]:
        for left, right in self.sides:
            pairs = zip_longest(read_lines(left), read_lines(right))
            for done, (source, target) in enumerate(pairs):
                if source is None or target is None:
                    surplus = [
                        bool((a or b or "").strip()) for a, b in chain([(source, target)], pairs)
                    ]
                    if not any(surplus):  # An editor left blank lines at the end of one side.
                        break
                    more = done + len(surplus)
                    counts = (done, more) if source is None else (more, done)
                    raise UserError(
                        f"{left} has {counts[0]} lines but {right} has {counts[1]}. "
                        "Give each line of one its counterpart in the other."
                    )
                yield source, target

    def places(self, side: int) -> Iterator[Place]:
        for files in self.sides:
            pairs = enumerate(ParallelFiles([files]), start=1)
            yield from ((files[side], number) for number, _ in pairs)


@dataclass(frozen=True)
class TabbedFile:
    path: Path

    @property
    def files(self) -> list[Path]:
        return [self.path]

    def __iter__(self) -> Iterator[TextPair]:
        for number, line in enumerate(read_lines(self.path), start=1):
            cells = [cell.strip().strip('"') for cell in line.split("\t") if cell.strip()]
            if len(cells) == 2:
                yield cells[0], cells[1]
            elif cells:
                raise LineError(
                    str(self.path),
                    number,
                    f"{quote(line)} is not two texts with a tab between them. "
                    "Correct the line, or remove it if it is a title.",
                )

    def places(self, side: int) -> Iterator[Place]:
        return filled_lines([self.path])


@dataclass(frozen=True, eq=False)
class Share:
    """Some of the pairs of a corpus."""

    corpus: Written
    taken: Bool[np.ndarray, " pairs"]

    @property
    def files(self) -> Sequence[Path]:
        return self.corpus.files

    def __iter__(self) -> Iterator[TextPair]:
        return compress(self.corpus, self.taken)

    def places(self, side: int) -> Iterator[Place]:
        return compress(self.corpus.places(side), self.taken)


@dataclass(frozen=True)
class Composed:
    corpus: Corpus

    @property
    def files(self) -> Sequence[Path]:
        return self.corpus.files

    def __iter__(self) -> Iterator[TextPair]:
        return ((composed(source), composed(target)) for source, target in self.corpus)


def filled_lines(files: Iterable[Path]) -> Iterator[Place]:
    for path in files:
        yield from ((path, n) for n, line in enumerate(read_lines(path), start=1) if line.strip())


def read_aligned(path: Path, references: Sequence[str], split: str, what: str) -> list[str]:
    """One line for each reference. Either may end in more blank lines than the other."""
    outputs, count = list(read_lines(path)), len(references)
    if not count or any(line.strip() for line in (*outputs[count:], *references[len(outputs) :])):
        raise UserError(
            f"{path} has {len(outputs)} lines and the {split} split has {count}. "
            f"Give one {what} for each example."
        )
    return outputs[:count] + [""] * (count - len(outputs))


def find_files(
    split: str, setting: str, suffix: str = "", held_out: Sequence[str] = ()
) -> list[Path]:
    """The files that the `setting` of `data.train`, `data.valid` or `data.test` names.

    A folder or a glob gives none of the files that the settings in `held_out` name.
    """
    paths = setting.split(",") if split == "train" else [setting]
    for path in paths if suffix else ():
        if Path(path).is_dir() and not any(Path(path + suffix + x).exists() for x in ("", ".gz")):
            raise UserError(
                f"{quote(path)} is a folder. Give the path of a file in it, without its {suffix}."
            )
    try:
        if suffix:
            return [plain_or_gzipped(path + suffix) for path in paths]
        return [file for path in paths for file in _files_named(path, held_out)]
    except UserError as error:
        if "," not in setting:
            raise
        advice = (
            f"A comma separates paths in data.train, so it names {len(paths)}. If the comma is "
            "part of a name, rename that file or folder."
            if split == "train"
            else f"data.{split} is one path: only data.train takes several, with commas."
        )
        raise UserError(f"{error} {advice}") from error


def _files_named(name: str, held_out: Sequence[str]) -> list[Path]:
    if (found := _shards(name)) is None:
        return [plain_or_gzipped(name)]
    if not found:
        raise UserError(f"{quote(name)} holds or matches no files. Check the data settings.")
    others = {x.resolve() for other in held_out for x in _files_named(other, ())}
    if not (kept := [path for path in found if path.resolve() not in others]):
        raise UserError(
            f"every file of {quote(name)} is also in data.valid or data.test. Give those other "
            "files, or set data.valid_fraction in their place."
        )
    if is_remote(name) or Path(name).is_dir():
        refuse_strays(name, kept)
    return kept


def _shards(name: str) -> list[Path] | None:
    if is_remote(name):
        return shards(str(local_copy(name))) if exists(name) else None
    return shards(name)


def plain_or_gzipped(path: str | Path) -> Path:
    for candidate in (str(path), f"{path}.gz"):
        if exists(candidate) if is_remote(candidate) else Path(candidate).is_file():
            return local_copy(candidate)
    if not is_remote(path) and Path(path).is_dir():
        raise UserError(f"{quote(str(path))} is a folder. Give the path of a file in it.")
    raise UserError(
        f"cannot find {quote(str(path))}, with or without .gz. Check the data settings."
    )


def stored_pairs(prefix: Path) -> ParallelFiles:
    return ParallelFiles([(prefix.with_suffix(".source"), prefix.with_suffix(".target"))])


def store_pairs(prefix: Path, pairs: Iterable[TextPair]) -> None:
    """Write what `stored_pairs` reads."""
    left, right = stored_pairs(prefix).files
    with left.open("wb") as sources, right.open("wb") as targets:
        for pair in pairs:
            for file, text in zip((sources, targets), pair, strict=True):
                file.write(text.replace("\n", " ").encode() + b"\n")


def holds_pairs(prefix: Path) -> bool:
    """Whether the files that `store_pairs` wrote still look whole."""
    files = stored_pairs(prefix).files
    for path in files:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read() != b"\n":
                return False
    left, right = (sum(1 for _ in read_lines(path)) for path in files)
    return left == right
