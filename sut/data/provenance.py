"""What a trained model remembers of its data: how it was read, and which inputs training had."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal, Self

import numpy as np
from jaxtyping import Bool, UInt64
from pydantic import BaseModel

from sut.data.mapped_arrays import is_among, mapped, sha256, windows
from sut.data.vocabulary import spaced
from sut.errors import UserError
from sut.system.files import replace_file
from sut.system.text import composed

Keys = UInt64[np.ndarray, " inputs"]  # A hash of each.
Mask = Bool[np.ndarray, " inputs"]  # One flag for each key.
Span = tuple[int, int]  # From a character of a running text up to another.
NOTES_FILE, KEYS_FILE = PROVENANCE_FILES = "provenance.json", "provenance.keys"
_KEY, _HEADER_BYTES = np.dtype("<u8"), 32


def hashed(inputs: Iterable[bytes]) -> Keys:
    digests = (hashlib.blake2b(x, digest_size=_KEY.itemsize).digest() for x in inputs)
    return np.frombuffer(b"".join(digests), _KEY)


def text_keys(texts: Iterable[str], keeps_spacing: bool = False) -> Keys:
    """Texts that a model cannot tell apart have one key."""
    return hashed(composed(x if keeps_spacing else spaced(x)).encode() for x in texts)


def checksum(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


class Layout(BaseModel, frozen=True):
    """The columns of a table, by name or else by number. What is unset is still to be found."""

    inputs: list[str] = []
    target: str | None = None
    header: bool | None = None
    by_position: bool = False  # Whether the first two stand in for columns that are not named.
    is_chosen: bool = False  # Whether the user named any.

    @property
    def is_loose(self) -> bool:
        """Whether a file without these columns is read by position."""
        return self.by_position and not self.is_chosen


class DataFile(BaseModel, frozen=True):
    name: str
    sha256: str | None  # None if it could not be read.


class HeldOutText(BaseModel, frozen=True):
    """The `valid` that was cut from a running text."""

    fraction: float
    spans: list[Span]
    sha256: str
    is_inherited: bool = False  # Whether it is that of the model which fine-tuning starts from.


class Notes(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    layout: Layout = Layout()
    keeps_spacing: bool = True  # Whether `data.tokenizer=char` gets a cell's white space as it is.
    # Of a run that held rows out by their position: the fraction, and the `checksum` of the rows'
    # keys. That is None only while a migration tries whether the files still give that split.
    positions: tuple[float, str | None] | None = None
    has_all_keys: bool = True  # Whether the keys cover every input that the weights have seen.
    is_split_lost: bool = False  # Whether rows of its own training file may be missing from them.
    held_out_text: HeldOutText | None = None
    # Whether a language model took its files as they are: with JSON's syntax, with any copies of
    # the held-out text, and with any space that SentencePiece adds.
    takes_raw_text: bool = False
    files: dict[str, list[DataFile]] = {}  # By data key.


@dataclass(frozen=True)
class Provenance:
    notes: Notes = field(default_factory=Notes)
    # Sorted. With those of the models that it was fine-tuned from.
    keys: Keys = field(default_factory=lambda: hashed([]))

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            notes = Notes.model_validate_json((folder / NOTES_FILE).read_bytes())
            keys = mapped(folder / KEYS_FILE, _KEY, offset=_HEADER_BYTES)
            if sha256(keys) != _header(folder):
                raise ValueError("wrong checksum")
            return cls(notes, keys)
        except (OSError, ValueError) as error:
            raise UserError(
                f"{folder / NOTES_FILE} or {KEYS_FILE} beside it is missing or damaged. "
                "Restore them from a copy."
            ) from error

    def store(self, folder: Path) -> None:
        keys = self.keys.astype(_KEY, copy=False)
        if (header := sha256(keys)) != _header(folder):
            replace_file(folder / KEYS_FILE, chain([header], map(bytes, windows(keys))))
        replace_file(folder / NOTES_FILE, self.notes.model_dump_json(indent=2).encode())

    def noting(self, **notes: object) -> "Provenance":
        return Provenance(self.notes.model_copy(update=notes), self.keys)

    def adding(self, keys: Keys) -> "Provenance":
        return Provenance(self.notes, np.union1d(self.keys, keys))

    def inherited(self) -> "Provenance":
        """What fine-tuning starts from. It reads and splits its own files."""
        text = self.notes.held_out_text
        return self.noting(
            layout=Layout(),
            positions=None,
            is_split_lost=False,
            files={},
            held_out_text=text and text.model_copy(update={"is_inherited": True}),
            takes_raw_text=False,
        )

    def has(self, keys: Keys) -> Mask:
        return is_among(keys, self.keys)


def _header(folder: Path) -> bytes | None:
    """The checksum that opens the file of keys."""
    with suppress(FileNotFoundError), (folder / KEYS_FILE).open("rb") as file:
        return file.read(_HEADER_BYTES)
    return None
