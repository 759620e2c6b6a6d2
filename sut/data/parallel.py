"""Pairs of texts in files: a line in each of two files, or two cells of a line."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Protocol

from sut.data.text import read_lines
from sut.errors import LineError, UserError, quote

TextPair = tuple[str, str]


class Corpus(Protocol):
    @property
    def files(self) -> Sequence[Path]: ...

    def __iter__(self) -> Iterator[TextPair]: ...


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
                    more = done + 1 + sum(1 for _ in pairs)
                    counts = (done, more) if source is None else (more, done)
                    raise UserError(
                        f"{left} has {counts[0]} lines but {right} has {counts[1]}. "
                        "Give each line of one its counterpart in the other."
                    )
                yield source, target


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


def plain_or_gzipped(path: str | Path) -> Path:
    for candidate in (Path(path), Path(f"{path}.gz")):
        if candidate.is_file():
            return candidate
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


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
