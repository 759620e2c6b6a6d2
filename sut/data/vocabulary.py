"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self, TypeVar

import numpy as np
from jaxtyping import Bool, Int
from pydantic import BaseModel

from sut.errors import UserError
from sut.system.text import read_text

SPECIALS = ("<unk>", "<s>", "</s>")
UNKNOWN, START, END = range(3)  # In every vocabulary but a tokenizer.json.
VISIBLE = str.maketrans(" \n\t", "\u2581\u21b5\u21e5")
_EDIT_BITS = 48  # For where a correction goes, and how much it replaces.
Ids = Int[np.ndarray, " tokens"]
Stored = TypeVar("Stored", bound=BaseModel)


class Vocabulary(ABC):
    """In a line, any run of white space is one space. Running text, and `char`, keep it all."""

    FILE_NAME: ClassVar[str]
    model: bytes  # What that file holds.
    as_trained: bytes  # All that decides the ids of a text, once that is normalised.
    composes: bool  # Whether text is first put in NFC.
    start, end = START, END
    unknown: int | None = UNKNOWN

    @abstractmethod
    def __init__(self, model: bytes) -> None: ...

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls((folder / cls.FILE_NAME).read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{folder / cls.FILE_NAME} is missing or damaged. Restore it from a copy."
            ) from error

    def store(self, folder: Path) -> None:
        (folder / self.FILE_NAME).write_bytes(self.model)

    def composing(self) -> Self:
        """The same tokens, for text that is first put in NFC."""
        return self

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line's ids, closed by `end`."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """One line, unless the tokens are characters and training's cells had line breaks."""

    @abstractmethod
    def encode_running(self, text: str) -> list[int]: ...

    def encode_prompt(self, text: str) -> list[int]:
        """In what a user types, a tokenizer.json finds its special tokens."""
        return self.encode_running(text)

    def encode_continuation(self, text: str) -> list[int]:
        """The same, for a text that follows another."""
        return self.encode_running(text)

    @abstractmethod
    def decode_running(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def tokenise(self, text: str, continues: bool = False) -> tuple[list[int], list[int]]:
        """The ids of running text, and how many characters begin in each token."""

    def recut(self, pieces: Iterable[str]) -> Iterator[str]:
        """The pieces of a text, with each cut moved to where it changes no token."""
        return iter(pieces)

    def encode_stream(self, pieces: Sequence[str], continues: bool) -> Ids:
        """An empty piece is an end token. The first piece `continues` a text, or begins one."""
        follows = [continues, *map(bool, pieces)]
        texts = [(piece, follows[n]) for n, piece in enumerate(pieces) if piece]
        found = iter(self._encode_pieces([x for x, _ in texts], [x for _, x in texts]))
        parts = [next(found) if piece else [self.end] for piece in pieces]
        return np.concatenate(parts, dtype=self.stored_type, casting="unsafe")

    @abstractmethod
    def _encode_pieces(self, texts: list[str], continue_texts: list[bool]) -> Sequence[Ids]: ...

    @abstractmethod
    def lost_bits(self, text: str) -> int:
        """The length of a code for what the tokens leave out, such as the text of an `<unk>`."""

    def for_running_text(self) -> Self:
        """The same tokens, for a text that may be cut or continued anywhere."""
        return self

    @abstractmethod
    def spell(self, ids: Sequence[int]) -> list[str]: ...

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The UTF-8 that each id adds to a text, which may be a part of a character."""
        return [b"" if n in (self.start, self.end) else self._bytes_of(n) for n in range(len(self))]

    @abstractmethod
    def _bytes_of(self, number: int) -> bytes: ...

    def answer_tokens(self, size: int) -> Bool[np.ndarray, " size"]:
        ids = np.arange(size)
        return (ids >= END) & (ids < len(self))

    @property
    def identity(self) -> bytes:
        """All that decides the ids of running text."""
        return self.model

    @property
    def stored_type(self) -> np.dtype:
        """For arrays of its ids."""
        return np.dtype("<u2" if len(self) <= 2**16 else "<u4")


def read_stored(kind: type[Stored], path: Path) -> Stored:
    """A JSON file that a task wrote into a run, such as its labels."""
    try:
        return kind.model_validate_json(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is damaged. Restore it from a copy.") from error


def spelling_bits(texts: Iterable[str]) -> int:
    """In UTF-8, each closed by a byte that UTF-8 never uses."""
    return sum(8 * (len(text.encode()) + 1) for text in texts)


def edit_bits(kept: str, text: str) -> int:
    """The length of a code that restores the text from what is kept of it."""
    if kept == text:
        return 0
    edits = SequenceMatcher(None, kept, text).get_opcodes()
    restored = [text[start:stop] for kind, _, _, start, stop in edits if kind != "equal"]
    return _EDIT_BITS * len(restored) + spelling_bits(restored)


def spaced(text: str) -> str:
    """Any run of white space, a tab or a stray line separator too, becomes one space."""
    return " ".join(text.split())
