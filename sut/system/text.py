"""Reading users' text: UTF-8, with or without a byte-order mark."""

import gzip
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from sut.errors import LineError, UserError

MOST_LINE_BYTES = 2**20
_NOT_UTF8 = "this is not UTF-8 text. Save it as UTF-8."


def composed(text: str) -> str:
    """Unicode's NFC, in which a letter and its accent are written one way, however typed."""
    return unicodedata.normalize("NFC", text)


def read_text(path: Path) -> str:
    """Any line ending becomes `\\n`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise LineError(
            str(path), 1 + error.object.count(b"\n", 0, error.start), _NOT_UTF8
        ) from error


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a plain or `.gz` file. Only a line feed ends one: corpora hold U+2028 too."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for _, lines in stream_lines(file):
                yield from lines
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}. Check the file.") from error
    except UserError as error:
        raise UserError(f"{path}, {error}") from error


def read_pieces(path: Path, keeps_endings: bool = False) -> Iterator[str]:
    """A plain or `.gz` file in pieces, of whole lines where it can. Endings become `\\n`."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    line = 1
    try:
        with opener(
            path, "rt", encoding="utf-8-sig", newline="" if keeps_endings else None
        ) as file:
            while piece := file.read(2**16) + file.readline(2**16):
                yield piece
                line += piece.count("\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}, at or after line {line}: {_NOT_UTF8}") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}. Check the file.") from error


def encode_lines(
    encode: Callable[[str], list[int]], lines: Sequence[str], origin: str = "", first_line: int = 1
) -> list[list[int]]:
    """`encode` on each line, naming the line in any `UserError`."""
    if isinstance(lines, str):
        raise TypeError("expected a list of lines, not one string")
    encoded: list[list[int]] = []
    try:
        for line in lines:
            encoded.append(encode(line))
    except UserError as error:
        raise LineError(origin, first_line + len(encoded), error) from error
    return encoded


def stream_lines(stream: BufferedIOBase) -> Iterator[tuple[int, list[str]]]:
    """The whole lines that have arrived, with the number of the first.

    So a file comes in large pieces, and a person or program that waits for each answer gets it.
    """
    number, unfinished = 1, b""
    while piece := stream.read1(MOST_LINE_BYTES):
        arrived = unfinished + piece
        if len(arrived.partition(b"\n")[0]) > MOST_LINE_BYTES:
            raise UserError(
                f"line {number} is too long: over {MOST_LINE_BYTES:,} bytes. Shorten it."
            )
        whole, newline, unfinished = arrived.rpartition(b"\n")
        if newline:
            yield from _decode(whole, number)
            number += whole.count(b"\n") + 1
    if number == 1 and b"\r" in unfinished.strip():
        raise LineError("", 1, "carriage returns alone divide this text. Save it with line feeds.")
    if unfinished:
        yield from _decode(unfinished, number)


def _decode(lines: bytes, number: int) -> Iterator[tuple[int, list[str]]]:
    try:
        text = lines.decode()
    except UnicodeDecodeError as error:
        good, newline, _ = lines[: error.start].rpartition(b"\n")
        if newline:
            yield from _decode(good, number)
        raise LineError("", number + lines.count(b"\n", 0, error.start), _NOT_UTF8) from error
    # Files that were joined have a byte-order mark at the start of a later line too.
    yield number, [line.removeprefix("\ufeff").removesuffix("\r") for line in text.split("\n")]
