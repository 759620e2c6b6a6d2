"""The text of a file: all of a plain one, or one field of each record in JSONL or Parquet."""

from collections.abc import Iterator
from io import StringIO
from pathlib import Path

from sut.data.table_files import SURROGATE, has_records, read_records
from sut.errors import LineError, quote
from sut.system.text import read_chunks, read_lines


def text_chunks(path: Path, field: str | None) -> Iterator[str]:
    """Without a `field`, any file is plain."""
    if field and has_records(path):
        return (document for _, document in read_documents(path, field))
    return read_chunks(path)


def numbered_lines(path: Path, field: str | None) -> Iterator[tuple[int, str]]:
    """Those with any text, each with the line of the file that holds it."""
    lines: Iterator[tuple[int, str]] = enumerate(read_lines(path), start=1)
    if field and has_records(path):
        lines = ((n, line) for n, text in read_documents(path, field) for line in text.split("\n"))
    return ((number, line) for number, line in lines if line.strip())


def read_documents(path: Path, field: str) -> Iterator[tuple[int, str]]:
    """Each ends in a line feed."""
    for line, record in read_records(path):
        if field not in record:
            advice = f"Set data.text_field to one of: {quote(', '.join(record))}."
            raise LineError(str(path), line, f"there is no field {quote(field)}. {advice}")
        if (text := record[field]) is None or text == "":
            continue
        if not isinstance(text, str) or SURROGATE.search(text):
            fault = f"the field {quote(field)} is not text. Correct it, or set data.text_field."
            raise LineError(str(path), line, fault)
        yield line, StringIO(text, newline=None).read().removesuffix("\n") + "\n"
