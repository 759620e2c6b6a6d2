"""Running text, line breaks and all: in pieces, as token arrays, and in blocks."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Int

from sut.config import DataConfig
from sut.data.cache import cached
from sut.data.corpus import digest
from sut.data.tokenizers import Tokenizer
from sut.data.vocabulary import Vocabulary
from sut.errors import UserError
from sut.system.text import composed, read_pieces


@dataclass(frozen=True)
class RunningText:
    """The files one after another, from the share `start` of their characters up to `stop`."""

    files: Sequence[Path]
    start: float = 0
    stop: float = 1

    def __iter__(self) -> Iterator[str]:
        first, last, done = 0, float("inf"), 0
        if (self.start, self.stop) != (0, 1):
            first, last = int(self.start * self._length), int(self.stop * self._length)
        for piece in self._pieces():
            if part := piece[max(first - done, 0) : int(max(min(last - done, len(piece)), 0))]:
                yield part
            done += len(piece)

    def _pieces(self) -> Iterator[str]:
        return (composed(piece) for path in self.files for piece in read_pieces(path))

    @cached_property
    def _length(self) -> int:
        return sum(map(len, self._pieces()))


class TextPreparation:
    """As `Preparation`, for running text."""

    def __init__(self, text: RunningText, config: DataConfig) -> None:
        self.text, self.config = text, config
        self._inputs = {"files": list(map(digest, text.files)), "share": [text.start, text.stop]}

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
        folder = cached(self.config, "tokens", inputs | {"dummy_prefix": False}, build)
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
