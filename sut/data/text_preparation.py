"""From running text to a vocabulary and memory-mapped arrays, in memory of a fixed size."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from jaxtyping import Int

from sut.config import DataConfig
from sut.data.appending import TextBatch, write_arrays
from sut.data.blocks import MANY_BLOCKS, Blocks, after_start_token
from sut.data.cache import cached, checksum_of, file_digests
from sut.data.examples import Examples, Sequences
from sut.data.mapped_arrays import mapped, sha256, windows, write_sorted, write_union
from sut.data.passages import Passages
from sut.data.provenance import Keys
from sut.data.running_text import RunningText
from sut.data.tokenizers import Tokenizer
from sut.data.vocabulary import Vocabulary
from sut.errors import UserError
from sut.system.progress import progress

# A vocabulary is learnt from about this many bytes at most, since its trainer holds them all.
_SAMPLE_BYTES = {"bpe": 2**25, "unigram": 2**23, "word": 2**25}
_TOKENS_FILE = "text.ids"


class TextPreparation:
    """As `Preparation`, for running text."""

    def __init__(self, text: RunningText, config: DataConfig) -> None:
        self.text, self.config = text, config
        self.inputs = {"files": file_digests(config, text.files)} | text.identity

    def passages(self) -> Passages:
        def work(batch: TextBatch) -> list[np.ndarray]:
            found = Passages.of(filter(None, batch.pieces))
            return [batch.offset + found.ends, found.keys]

        def build(folder: Path) -> None:
            with progress("hashing the text"):
                write_arrays([folder / "ends", folder / "keys"], self._nonempty(), work)

        folder = cached(
            self.config, "passages", self.inputs | {"layout": "mapped"}, build, resumes=True
        )
        return Passages(mapped(folder / "ends", "<i8"), mapped(folder / "keys", "<u8"))

    def keys(self) -> Keys:
        """Those of the passages, sorted."""

        def build(folder: Path) -> None:
            write_sorted(folder / "keys", windows(self.passages().keys))

        return mapped(cached(self.config, "keys", self.inputs, build) / "keys", "<u8")

    def pieces(self) -> list[str]:
        """Those of a short part of long files, which are then not read again."""

        def build(folder: Path) -> None:
            (folder / "pieces.json").write_text(json.dumps(list(self.text)), encoding="utf-8")

        folder = cached(self.config, "excerpt", self.inputs, build)
        return json.loads((folder / "pieces.json").read_bytes())

    def vocabulary(self, tokenizer: Tokenizer) -> Vocabulary:
        def build(folder: Path) -> None:
            with progress("training a vocabulary"):
                tokenizer.train(self._sample(self.config.tokenizer or tokenizer.usual)).store(
                    folder
                )

        sizes = {"size": self.config.vocabulary_size, "lines": self.config.vocabulary_pairs}
        inputs = self.inputs | sizes | tokenizer.cache_inputs
        return tokenizer.kind.read(cached(self.config, "vocabulary", inputs, build))

    def tokens(self, vocabulary: Vocabulary) -> tuple[Int[np.ndarray, " tokens"], Path]:
        """The ids, memory-mapped, and their folder. An end token closes each document."""

        def build(folder: Path) -> None:
            with progress("tokenising"):
                write_tokens(folder / _TOKENS_FILE, self._nonempty(), vocabulary)

        inputs = self.inputs | {"vocabulary": hashlib.sha256(vocabulary.identity).hexdigest()}
        inputs["spelling"] = vocabulary.encode_running("a")  # It shows any space that is added.
        folder = cached(self.config, "tokens", inputs, build, resumes=True)
        return mapped(folder / _TOKENS_FILE, vocabulary.stored_type), folder

    def blocks(self, vocabulary: Vocabulary, size: int) -> tuple[Examples, Path]:
        """The same as examples. Of very many, a last and shorter one is left out."""
        tokens, folder = self.tokens(vocabulary)
        count = len(tokens) // size
        are_many = count >= MANY_BLOCKS and self.text.by_document
        if not are_many:
            starts = np.arange(0, len(tokens), size)
            blocks = Sequences(tokens, starts, np.minimum(size, len(tokens) - starts))
        else:
            blocks = Sequences(tokens, self._starts(count, size), np.broadcast_to(size, count))
        examples = after_start_token(blocks, vocabulary.start)
        if self.text.by_document:  # The checkpoints of earlier runs have a hash of every array.
            identity = f"{checksum_of(folder, _TOKENS_FILE)} {vocabulary.start} {size}"
            examples = Blocks(examples.source, examples.target, identity, are_many)
        return examples, folder

    def _starts(self, count: int, size: int) -> Int[np.ndarray, " blocks"]:
        def build(folder: Path) -> None:
            with (folder / "starts").open("wb") as file:
                for first in range(0, count, MANY_BLOCKS):
                    blocks = np.arange(first, min(first + MANY_BLOCKS, count), dtype="<i8")
                    file.write((size * blocks).tobytes())

        folder = cached(self.config, "blocks", {"count": count, "size": size}, build)
        return mapped(folder / "starts", "<i8")

    def _sample(self, kind: str) -> Iterator[str]:
        """Evenly spaced lines or, where white space is a token, pieces."""
        pieces = filter(None, self._nonempty())
        if kind == "char":
            return pieces
        lines = size = 0
        for piece in self.text:
            lines += sum(map(bool, piece.split("\n")))
            size += len(piece.encode())
        every = -(-size // _SAMPLE_BYTES[kind])
        if kind == "word":
            return islice(pieces, 0, None, every)
        every = max(every, -(-lines // self.config.vocabulary_pairs))
        return islice((x for piece in pieces for x in piece.split("\n") if x), 0, None, every)

    def _nonempty(self) -> Iterator[str]:
        if not any(piece.strip() for piece in self.text):
            raise UserError(f"{self.text.files[0]} has no text to train on. Check the file.")
        return iter(self.text)


def write_tokens(path: Path, pieces: Iterable[str], vocabulary: Vocabulary) -> None:
    def work(batch: TextBatch) -> list[np.ndarray]:
        return [vocabulary.encode_stream(batch.pieces, batch.continues)]

    write_arrays([path], vocabulary.recut(pieces), work)


def united_keys(config: DataConfig, *sets: Keys) -> Keys:
    """Each is sorted, and so is their union."""
    if len(filled := [keys for keys in sets if len(keys)]) == 1:
        return filled[0]
    inputs = {"union": [sha256(keys).hex() for keys in sets]}
    folder = cached(config, "keys", inputs, lambda folder: write_union(folder / "keys", sets))
    return mapped(folder / "keys", "<u8")
