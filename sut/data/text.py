"""Reading users' text: UTF-8, with or without a byte-order mark."""

from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

from sut.errors import UserError

MOST_LINE_BYTES = 2**20


def read_text(path: Path) -> str:
    """Any line ending becomes `\\n`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}, {_not_utf8(error, 1)}") from error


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
            lines = _decode(whole, number)
            yield number, lines
            number += len(lines)
    if unfinished:
        yield number, _decode(unfinished, number)


def _decode(lines: bytes, number: int) -> list[str]:
    try:
        return [line.removesuffix("\r") for line in lines.decode("utf-8-sig").split("\n")]
    except UnicodeDecodeError as error:
        raise UserError(_not_utf8(error, number)) from error


def _not_utf8(error: UnicodeDecodeError, first_line: int) -> str:
    line = first_line + error.object.count(b"\n", 0, error.start)
    return f"line {line}: this is not UTF-8 text. Save it as UTF-8."
