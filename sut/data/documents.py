"""The text of a file: all of a plain one, or one field of each record in JSONL or Parquet."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard

from sut.data.table_files import has_records, read_records
from sut.errors import LineError, quote
from sut.system.text import read_lines


def numbered_lines(path: Path, field: str | None) -> Iterator[tuple[int, str]]:
    """Those with any text, each with the line of the file that holds it."""
    lines: Iterator[tuple[int, str]] = enumerate(read_lines(path), start=1)
    if field and has_records(path):
        lines = ((n, line) for n, text in read_documents(path, field) for line in text.split("\n"))
    return ((number, line) for number, line in lines if line.strip())


def read_documents(path: Path, field: str) -> Iterator[tuple[int, str]]:
    """Each with its line in the file. Every line ending becomes a line feed."""
    for line, record in read_records(path):
        if field not in record:
            advice = f"Set data.text_field to one of: {quote(', '.join(record))}."
            raise LineError(str(path), line, f"there is no field {quote(field)}. {advice}")
        if (text := record[field]) is None or text == "":
            continue
        if not _is_text(text):
            fault = f"the field {quote(field)} is not text. Correct it, or set data.text_field."
            raise LineError(str(path), line, fault)
        yield line, text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def as_lines(document: str) -> str:
    return document.removesuffix("\n") + "\n"


def _is_text(value: object) -> TypeGuard[str]:
    """JSON can escape a surrogate, but UTF-8 cannot hold one."""
    try:
        return isinstance(value, str) and (value.isascii() or bool(value.encode("utf-32-le")))
    except UnicodeEncodeError:
        return False
