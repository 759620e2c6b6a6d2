"""Running text in blocks of tokens: packed for training, and by document for scoring."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from sut.data.examples import Examples, Sequences
from sut.data.vocabulary import Vocabulary

MANY_BLOCKS = 2**20  # From here on, nothing is held in memory for each block.


@dataclass(frozen=True)
class Blocks(Examples):
    """Training blocks, which are known without reading their tokens."""

    identity: str
    are_many: bool  # Then they are all equally long.

    @property
    def lengths(self) -> Int[np.ndarray, " examples"]:
        return self.target.lengths

    def fingerprint(self) -> str:
        return hashlib.sha256(self.identity.encode()).hexdigest()


def after_start_token(texts: Sequences, start: int) -> Examples:
    """Examples whose source is the start token alone."""
    starts, lengths = (np.broadcast_to(np.int64(x), len(texts)) for x in (0, 1))
    return Examples(Sequences(np.array([start], np.int32), starts, lengths), texts)


class HeldOutBlocks(NamedTuple):
    """No block crosses from one document into the next, and none has an end token."""

    documents: list[str]
    texts: list[str]  # Of the blocks. Joined, they are the documents.
    ids: Sequences
    offsets: Int[np.ndarray, " tokens"]  # The characters of the documents before each token.

    @classmethod
    def of(cls, pieces: Iterable[str], vocabulary: Vocabulary, size: int) -> Self:
        documents, texts, done = [], [], 0
        ids, lengths, offsets = ([np.zeros(0, x)] for x in (np.int32, np.int64, np.int64))
        for parts in _documents(vocabulary.recut(pieces)):
            documents.append(text := "".join(parts))
            tokens, places = _tokenised(parts, vocabulary)
            firsts = np.arange(0, len(tokens), size)
            texts += [text[a:b] for a, b in pairwise([*places[firsts].tolist(), len(text)])]
            ids.append(tokens)
            lengths.append(np.minimum(size, len(tokens) - firsts))
            offsets.append(done + places.clip(max=len(text) - 1))
            done += len(text)
        blocks = Sequences.end_to_end(np.concatenate(ids), np.concatenate(lengths))
        return cls(documents, texts, blocks, np.concatenate(offsets))

    def encoded_apart(self, vocabulary: Vocabulary) -> Self:
        """Earlier releases encoded each block's text by itself, and their checkpoints show it."""
        texts = list(filter(None, self.texts))
        ids = Sequences.of(list(map(vocabulary.encode_running, texts)))
        offsets = _tokenised(texts, vocabulary)[1]
        return self._replace(texts=texts, ids=ids, offsets=offsets)


def _documents(pieces: Iterable[str]) -> Iterator[list[str]]:
    return (list(parts) for is_text, parts in groupby(pieces, bool) if is_text)


def _tokenised(
    parts: Sequence[str], vocabulary: Vocabulary
) -> tuple[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]]:
    """The ids, and the characters before each."""
    ids, widths = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)]
    for number, part in enumerate(parts):
        tokens, characters = vocabulary.tokenise(part, continues=number > 0)
        ids.append(np.array(tokens, np.int32))
        widths.append(np.array(characters, np.int64))
    joined = np.concatenate(widths)
    return np.concatenate(ids), joined.cumsum() - joined
