"""Running text, line breaks and all: in pieces, as token arrays, and in blocks."""

import hashlib
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
from jaxtyping import Int

from sut.config import DataConfig
from sut.data.cache import cached
from sut.data.corpus import digest
from sut.data.documents import text_chunks
from sut.data.passages import Passages
from sut.data.provenance import Span, checksum
from sut.data.table_files import has_records
from sut.data.tokenizers import Tokenizer
from sut.data.vocabulary import Vocabulary
from sut.errors import UserError
from sut.system.text import composed


@dataclass(frozen=True)
class RunningText:
    """The files one after another, or some `spans` of their characters, in order."""

    files: Sequence[Path]
    field: str | None = None  # That holds the text, in a file of records.
    spans: Sequence[Span] = ((0, sys.maxsize),)

    def __iter__(self) -> Iterator[str]:
        pieces = (composed(x) for path in self.files for x in text_chunks(path, self.field))
        done = 0
        for piece in pieces:
            first = bisect_right(self.spans, done, key=itemgetter(1))
            last = bisect_left(self.spans, done + len(piece), key=itemgetter(0))
            if part := "".join(
                piece[max(a - done, 0) : b - done] for a, b in self.spans[first:last]
            ):
                yield part
            done += len(piece)

    def checksum(self) -> str:
        found = hashlib.sha256()
        for piece in self:
            found.update(piece.encode())
        return found.hexdigest()


class TextPreparation:
    """As `Preparation`, for running text."""

    def __init__(self, text: RunningText, config: DataConfig) -> None:
        self.text, self.config = text, config
        self._inputs: dict[str, object] = {
            "files": list(map(digest, text.files)),
            "fields": [text.field if has_records(path) else None for path in text.files],
            "held_out": checksum(np.array(text.spans, "<i8")),
        }

    def passages(self) -> Passages:
        def build(folder: Path) -> None:
            for name, array in Passages.of(self._nonempty())._asdict().items():
                np.save(folder / name, array)

        folder = cached(self.config, "passages", self._inputs, build)
        return Passages(*(np.load(folder / f"{name}.npy") for name in Passages._fields))

    def vocabulary(self, tokenizer: Tokenizer) -> Vocabulary:
        most = self.config.vocabulary_pairs

        def lines() -> Iterator[str]:
            return (line for piece in self._nonempty() for line in piece.split("\n") if line)

        def build(folder: Path) -> None:
            texts = self._nonempty()
            if tokenizer.has_fixed_size:  # SentencePiece holds all its lines in memory.
                texts = islice(lines(), 0, None, -(-sum(1 for _ in lines()) // most) or 1)
            tokenizer.train(texts).store(folder)

        sizes = {"size": self.config.vocabulary_size, "lines": most}
        inputs = self._inputs | sizes | tokenizer.cache_inputs
        return tokenizer.kind.read(cached(self.config, "vocabulary", inputs, build))

    def tokens(self, vocabulary: Vocabulary) -> tuple[Int[np.ndarray, " tokens"], Path]:
        """The ids, memory-mapped, and their folder."""

        def build(folder: Path) -> None:
            with (folder / "text.ids").open("wb") as file:
                for piece in self._nonempty():
                    ids = vocabulary.encode_running(piece)
                    file.write(np.array(ids, vocabulary.stored_type).tobytes())

        inputs = self._inputs | {"vocabulary": hashlib.sha256(vocabulary.model).hexdigest()}
        inputs["spelling"] = vocabulary.encode_running("a")  # It shows any space that is added.
        folder = cached(self.config, "tokens", inputs, build)
        return np.memmap(folder / "text.ids", vocabulary.stored_type, "r"), folder

    def _nonempty(self) -> Iterator[str]:
        if not any(piece.strip() for piece in self.text):
            raise UserError(f"{self.text.files[0]} has no text to train on. Check the file.")
        return iter(self.text)


def cut_into_blocks(text: RunningText, vocabulary: Vocabulary, size: int) -> list[str]:
    """Of `size` tokens each, but for the last. Joined, they are the text."""
    whole = "".join(text)
    counts = np.cumsum([n for piece in text for n in vocabulary.characters(piece)], dtype=int)
    ends = [*counts[size - 1 : -1 : size].tolist(), len(whole)]
    return [block for a, b in pairwise([0, *ends]) if (block := whole[a:b])]
