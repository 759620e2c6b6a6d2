"""Running text, line breaks and all, read in pieces of a bounded size."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Int

from sut.data.documents import as_lines, read_documents
from sut.data.mapped_arrays import sha256, windows
from sut.data.table_files import has_records
from sut.system.text import composed, cut_into_chunks, read_chunks

Spans = Int[np.ndarray, "spans 2"]  # Each from a character up to another, in order.


@dataclass(frozen=True, eq=False)
class RunningText:
    """The files one after another, or some `spans` of their characters."""

    files: Sequence[Path]
    field: str | None = None  # That holds the text, in a file of records.
    by_document: bool = True  # Earlier releases joined all files and records into one text.
    composes: bool = True  # Whether it is put in NFC.
    spans: Spans | None = None

    @property
    def has_documents(self) -> bool:
        """Each record is one, and so is each of several plain files."""
        return self.by_document and (len(self.files) > 1 or any(map(self._has_records, self.files)))

    def __iter__(self) -> Iterator[str]:
        """If it has documents, an empty piece closes each."""
        pieces = map(composed, self._pieces()) if self.composes else self._pieces()
        is_open = False
        for piece in pieces if self.spans is None else _within(pieces, self.spans):
            if piece or is_open:
                yield piece
            is_open = bool(piece)

    @property
    def identity(self) -> dict[str, object]:
        """All but the bytes of the files that decides what the text is."""
        spans = np.array([(0, sys.maxsize)], "<i8") if self.spans is None else self.spans
        later = {"documents": self.has_documents, "as_typed": not self.composes}
        return {
            "fields": [self.field if has_records(path) else None for path in self.files],
            "held_out": sha256(spans).hex(),
        } | {name: True for name, is_so in later.items() if is_so}

    def _has_records(self, path: Path) -> bool:
        return bool(self.field) and has_records(path)

    def _pieces(self) -> Iterator[str]:
        closing = [""] * self.has_documents
        for path in self.files:
            if not (self.field and has_records(path)):
                yield from read_chunks(path)
                yield from closing
                continue
            for _, text in read_documents(path, self.field):
                yield from cut_into_chunks(text) if closing else [as_lines(text)]
                yield from closing


def text_checksum(pieces: Iterable[str]) -> str:
    found = hashlib.sha256()
    for piece in pieces:
        found.update(piece.encode())
    return found.hexdigest()


def _within(pieces: Iterable[str], spans: Spans) -> Iterator[str]:
    remaining, done = (map(int, span) for part in windows(spans) for span in part), 0
    past_the_end = (sys.maxsize, sys.maxsize)
    start, stop = next(remaining, past_the_end)
    for piece in pieces:
        parts, end = [], done + len(piece)
        while start < end:
            parts.append(piece[max(start - done, 0) : stop - done])
            if stop > end:
                break
            start, stop = next(remaining, past_the_end)
        if (part := "".join(parts)) or not piece:
            yield part
        done = end
