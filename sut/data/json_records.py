"""The records of a JSON file, one at a time. DuckDB could not say on which line each stands."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sut.errors import LineError, quote
from sut.system.text import line_ending, open_text

Record = tuple[int, dict[str, Any]]  # A line, and the value of each field.
MAX_RECORD = 2**25  # Characters. A record is parsed whole, in memory.
_OPENS_ARRAY, _BETWEEN_RECORDS = re.compile(r"\s*\["), re.compile(r"\s*,?\s*")


def json_records(path: Path) -> Iterator[Record]:
    """One object on each line, or an array of them."""
    with open_text(path, newline=line_ending(path)) as file:
        for line, read in enumerate(iter(partial(file.readline, MAX_RECORD), ""), start=1):
            text = read.removeprefix("\ufeff")  # Files that were joined have one at each start.
            if opening := _OPENS_ARRAY.match(text):
                rest = iter(partial(file.read, MAX_RECORD // 16), "")
                yield from _array_records(path, line, text[opening.end() :], rest)
            elif len(read) == MAX_RECORD:
                raise _too_long(path, line)
            elif text and not text.isspace():
                try:
                    value = json.loads(text)
                except (ValueError, RecursionError):
                    value = None
                yield _record(path, line, text, value)


def _array_records(path: Path, line: int, text: str, rest: Iterator[str]) -> Iterator[Record]:
    """`text` follows the opening bracket, and `rest` follows that."""
    decoder, place, ending = json.JSONDecoder(), 0, line_ending(path)
    while gap := _BETWEEN_RECORDS.match(text, place):
        start, first = gap.end(), line + gap[0].count(ending)
        if text.startswith("]", start):
            if text[start + 1 :].strip() or any(map(str.strip, rest)):
                raise _no_array(path, first, "more follows its end")
            return
        try:
            value, place = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            if len(text) - place > MAX_RECORD and cause.startswith("Unterminated"):
                raise _too_long(path, first) from error
            if len(text) - place > MAX_RECORD or not (more := next(rest, "")):
                line = first + text.count(ending, start, getattr(error, "pos", start))
                raise _no_array(path, line, cause) from error
            text, place = text[place:] + more, 0
            continue
        yield _record(path, first, text[start:place], value)
        line = first + text.count(ending, start, place)


def _record(path: Path, line: int, text: str, value: object) -> Record:
    if not isinstance(value, dict):
        shown = quote(text.rstrip("\r\n"))
        raise LineError(str(path), line, f"{shown} is no JSON object. Give one for each row.")
    return line, value


def _no_array(path: Path, line: int, cause: str) -> LineError:
    fault = f"this is no JSON array ({cause}). Give one, or an object on each line."
    return LineError(str(path), line, fault)


def _too_long(path: Path, line: int) -> LineError:
    advice = "Divide it, or save its text as a plain file, which may have any length."
    return LineError(str(path), line, f"this record has over {MAX_RECORD:,} characters. {advice}")
