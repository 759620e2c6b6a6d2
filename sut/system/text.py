"""Reading users' text as UTF-8. Python's `utf-8-sig` codec drops a byte-order mark."""

import codecs
import gzip
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedIOBase, BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from sut.errors import LineError, UserError

MAX_LINE_BYTES = 2**20
_CHUNK = 2**16  # Characters.
_ENCODING = "utf-8-sig"
_PACKED = (".zst", ".zstd", ".bz2", ".xz", ".zip", ".tar", ".tgz")
_NOT_UTF8 = "this is not UTF-8 text. Save it as UTF-8."


def composed(text: str) -> str:
    """Unicode's NFC, in which a letter and its accent are written one way, however typed."""
    return unicodedata.normalize("NFC", text)


def read_text(path: Path) -> str:
    """The whole file, with every line ending as `\\n`."""
    try:
        return path.read_text(encoding=_ENCODING)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise LineError(str(path), line, _NOT_UTF8) from error


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a plain or `.gz` file. Only a line feed ends one: corpora hold U+2028 too."""
    with _opened(path) as file:
        yield from _decoded_lines(file, str(path), first_line=1)


def read_chunks(path: Path) -> Iterator[str]:
    """A plain or `.gz` file in chunks that end with a line, unless that line is very long."""
    with open_text(path) as file:
        while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
            yield chunk


def cut_into_chunks(text: str) -> Iterator[str]:
    """The chunks that `read_chunks` would give of it."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + _CHUNK, start + 2 * _CHUNK) + 1 or start + 2 * _CHUNK
        yield text[start:stop]
        start = stop


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIOWrapper]:
    """Python's `open` for a plain or `.gz` file, with its faults as messages."""
    try:
        with _opened(path) as raw, TextIOWrapper(raw, _ENCODING, newline=newline) as file:
            yield file
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error


def line_ending(path: Path) -> str:
    """The first line's is the file's. Scraped text has carriage returns within lines."""
    with open_text(path, newline="") as file:
        while part := file.readline(_CHUNK):
            if part.endswith(("\r", "\n")):
                is_cut = len(part) == _CHUNK and file.read(1) == "\n"
                return "\n" if is_cut else part[-1]
    return "\n"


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
    """The lines that have arrived so far, with the number of the first.

    A file comes in large batches, and a person or program that waits for each answer gets it.
    """
    first_line = 1
    while arrived := stream.read1(MAX_LINE_BYTES):
        if not arrived.endswith(b"\n"):
            arrived += stream.readline(MAX_LINE_BYTES)
        lines: list[str] = []
        try:
            lines.extend(_decoded_lines(BytesIO(arrived), "", first_line))
        except UserError:
            if lines:  # The lines before a bad one are still answered.
                yield first_line, lines
            raise
        yield first_line, lines
        first_line += len(lines)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if path.suffix.lower() in _PACKED:
        raise UserError(f"cannot read {path}: of packed files, only .gz is read. Unpack it.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}. Check the file.") from error


def _not_utf8(path: Path) -> LineError:
    """The decoder works on blocks, so a second pass finds the line."""
    with _opened(path) as file:
        decode, line = codecs.getincrementaldecoder("utf-8")().decode, 1
        with suppress(UnicodeDecodeError):
            while part := file.readline(MAX_LINE_BYTES):
                line += decode(part).endswith("\n")
        return LineError(str(path), line, _NOT_UTF8)


def _decoded_lines(file: BufferedIOBase, origin: str, first_line: int) -> Iterator[str]:
    lines = iter(partial(file.readline, MAX_LINE_BYTES + 1), b"")
    for number, line in enumerate(lines, start=first_line):
        if len(line) > MAX_LINE_BYTES:
            fault = f"line {number} is too long: over {MAX_LINE_BYTES:,} bytes. Shorten it."
            raise UserError(f"{origin}, {fault}" if origin else fault)
        if number == 1 and not line.endswith(b"\n") and b"\r" in line.strip():
            fault = "carriage returns alone divide this text. Save it with line feeds."
            raise LineError(origin, 1, fault)
        try:
            yield line.decode(_ENCODING).rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise LineError(origin, number, _NOT_UTF8) from error
