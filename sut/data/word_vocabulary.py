"""A vocabulary of whole words or of characters, which is no larger than the text needs."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from sut.data.vocabulary import (
    END,
    SPECIALS,
    UNKNOWN,
    VISIBLE,
    Ids,
    Vocabulary,
    spaced,
    spelling_bits,
)
from sut.system.text import composed

Unit = Literal["word", "char"]
_RUNNING_WORD = re.compile(r" ?\S+|\s")  # A word takes the space before it, so none is lost.


class _Stored(BaseModel):
    format_version: Literal[1] = 1
    unit: Unit
    running: bool  # Whether white space is kept as it is.
    tokens: list[str]  # From the first id after the special ones.


class WordVocabulary(Vocabulary):
    """Anything that training never saw becomes `<unk>`."""

    FILE_NAME = "vocabulary.json"
    composes = True

    def __init__(self, model: bytes) -> None:
        self.model = self.as_trained = model
        stored = _Stored.model_validate_json(model)
        self._unit, self._running = stored.unit, stored.running
        self._tokens = [*SPECIALS, *stored.tokens]
        self._ids = {token: n for n, token in enumerate(stored.tokens, start=len(SPECIALS))}

    @classmethod
    def train(cls, texts: Iterable[str], size: int, unit: Unit, running: bool = False) -> Self:
        """The most frequent, up to `size` with the special tokens."""
        counts: Counter[str] = Counter()
        for text in texts:
            counts.update(_split(text, unit, running))
        tokens = sorted(counts, key=lambda token: (-counts[token], token))[: size - len(SPECIALS)]
        return cls(_Stored(unit=unit, running=running, tokens=tokens).model_dump_json().encode())

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return [[*self.encode_running(line), END] for line in lines]

    def encode_running(self, text: str) -> list[int]:
        tokens = _split(text, self._unit, self._running)
        return [self._ids.get(token, UNKNOWN) for token in tokens]

    def decode(self, ids: Sequence[int]) -> str:
        return self.decode_running(ids)

    def decode_running(self, ids: Sequence[int]) -> str:
        between = " " if self._unit == "word" and not self._running else ""
        return between.join(self._tokens[n] for n in ids if n == UNKNOWN or n > END)

    def tokenise(self, text: str, continues: bool = False) -> tuple[list[int], list[int]]:
        return self.encode_running(text), list(map(len, _split(text, self._unit, self._running)))

    def lost_bits(self, text: str) -> int:
        unknown = [x for x in _split(text, self._unit, self._running) if x not in self._ids]
        # A character's first byte says where it ends.
        return (
            8 * len("".join(unknown).encode()) if self._unit == "char" else spelling_bits(unknown)
        )

    def spell(self, ids: Sequence[int]) -> list[str]:
        return [self._tokens[number].translate(VISIBLE) for number in ids]

    def _bytes_of(self, number: int) -> bytes:
        return (" " * (self._unit == "word" and not self._running) + self._tokens[number]).encode()

    def _encode_pieces(self, texts: list[str], continue_texts: list[bool]) -> Sequence[Ids]:
        if self._unit == "word":
            return [np.array(self.encode_running(text), np.int32) for text in texts]
        codes = (np.frombuffer(composed(text).encode("utf-32-le"), "<u4") for text in texts)
        return list(map(self._ids_by_code.take, codes))

    @cached_property
    def _ids_by_code(self) -> Ids:
        table = np.full(sys.maxunicode + 1, UNKNOWN, self.stored_type)
        table[list(map(ord, self._ids))] = list(self._ids.values())
        return table


def _split(text: str, unit: Unit, running: bool) -> Sequence[str]:
    text = composed(text if running else spaced(text))
    if unit == "char":
        return text
    return _RUNNING_WORD.findall(text) if running else text.split()
