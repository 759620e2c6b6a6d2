"""Which cells of a table's rows are the input and the target."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from sut.config.data import NAMED_SEPARATORS
from sut.data.provenance import Layout
from sut.data.table_files import (
    SAMPLED_ROWS,
    SURROGATE,
    Dialect,
    Row,
    filled,
    has_records,
    read_records,
    read_rows,
)
from sut.errors import LineError, UserError, quote
from sut.system.text import composed

_NAME = re.compile(r"[^\W\d][\w.:/#()-]*( [\w.:/#()-]+){0,2}(?<!\.)")  # What a column is called.
_NUMBER = re.compile(r"[-+]?[\d.,]*\d%?")
_INDEX_NAMES = ("", "Unnamed: 0", "__index_level_0__")  # As pandas writes its index.


class Example(NamedTuple):
    line: int
    input: str  # The texts of a pair have a tab between them.
    target: str


class Table:
    """One file. What `layout` leaves open is settled by reading it, for other files to follow."""

    def __init__(
        self, path: Path, layout: Layout, separator: str | None = None, quoted: bool | None = None
    ) -> None:
        self.path, self.layout = path, layout
        self._dialect = Dialect(
            NAMED_SEPARATORS.get(separator or "", separator), quoted, layout.by_position
        )

    def __iter__(self) -> Iterator[Example]:
        for line, (*inputs, target) in self._fields() if has_records(self.path) else self._cells():
            text = (
                inputs[0] if len(inputs) == 1 else "\t".join(x.replace("\t", " ") for x in inputs)
            )
            if not text.strip():
                raise self._fault(
                    line, "this row has no input. Fill it in, or set data.input_field."
                )
            yield Example(line, text, target)

    def describe(self) -> str:
        """Once it has been read."""
        layout = self.layout
        shown = quote if layout.header else str
        inputs, target = " and ".join(map(shown, layout.inputs)), shown(layout.target or "")
        found = f"{self.path.name}, from column {inputs} to {target}"
        return found if layout.header else f"{found}, with no header"

    def _cells(self) -> Iterator[Row]:
        rows = read_rows(self.path, self._dialect)
        if not (sample := list(islice(rows, SAMPLED_ROWS))):
            return
        titles = next((n for n, row in enumerate(sample) if filled(row.cells) > 1), None)
        if titles is None:
            raise self._fault(
                sample[0].line,
                f"{quote(sample[0].cells[0])} is a single column. Give an input and a target on "
                "each row, with a tab or a comma between them, or set data.separator.",
            )
        first, *rest = sample[titles:]
        width, has_header = _width(first.cells), self._has_header(first, rest)
        names = first.cells[:width] if has_header else [str(n + 1) for n in range(width)]
        columns = self._settle(first.line, names, has_header)
        header = list(map(_key, names)) if has_header else None
        # With no header to mark where the table begins, a short row may be a broken example.
        for line, cells in chain(rest if header else sample, rows):
            if len(cells) < width or (len(cells) > width and filled(cells[width:])):
                raise self._fault(
                    line,
                    f"{quote(' | '.join(cells))} has {len(cells)} cells, where the table has "
                    f"{width} columns. Correct the row, quote a cell that holds the separator, or "
                    "set data.separator.",
                )
            # Files that were joined repeat their header.
            if header and _key(cells[0]) == header[0] and list(map(_key, cells[:width])) == header:
                continue
            yield Row(line, [cells[column] for column in columns])

    def _fields(self) -> Iterator[Row]:
        fields: list[str] = []
        for line, record in read_records(self.path):
            if not fields:
                names = list(record)
                fields = [names[n] for n in self._settle(line, names, has_header=True)]
            cells = []
            for field in fields:
                if (value := record.get(field)) is None:
                    value = next((x for k, x in record.items() if _key(k) == _key(field)), None)
                if not isinstance(value, str | int | float) or SURROGATE.search(str(value)):
                    fault = "is missing" if value is None else "is neither text nor a number"
                    raise self._fault(line, f"the field {quote(field)} {fault}. Correct the line.")
                cells.append(value if isinstance(value, str) else json.dumps(value))
            yield Row(line, cells)

    def _has_header(self, first: Row, rest: Sequence[Row]) -> bool:
        layout = self.layout
        fields = {_key(x) for x in (*layout.inputs, layout.target) if x}
        is_named = bool(fields) and fields <= set(map(_key, first.cells))
        if layout.is_loose and layout.header and fields and not is_named:
            return _is_header(first, rest)
        if layout.header is not None:
            return layout.header
        if not all(map(str.isdecimal, fields)):
            return True
        return _is_header(first, rest) or (is_named and not _recurs(first, rest))

    def _settle(self, line: int, names: Sequence[str], has_header: bool) -> list[int]:
        """The places of the inputs, and then of the target."""
        layout = self.layout
        try:
            inputs = [self._find(line, names, field) for field in layout.inputs]
            target = [self._find(line, names, layout.target)] if layout.target else []
        except UserError:
            if not layout.is_loose:
                raise
            inputs, target = [], []
        spare = [n for n, x in enumerate(names) if x.strip() not in _INDEX_NAMES]
        spare = [n for n in spare if n not in inputs + target]
        unset = [key for key, x in (("input_field", inputs), ("target_field", target)) if not x]
        if unset and len(spare) > len(unset) and not layout.by_position:
            raise self._fault(
                line,
                f"there are {len(names)} columns: {_listed(names)}. Choose among them with "
                f"{' and '.join(f'data.{key}' for key in unset)}.",
            )
        inputs, spare = (inputs, spare) if inputs else (spare[:1], spare[1:])
        columns = inputs + (target or spare[:1])
        if not inputs or len(set(columns)) <= len(inputs):
            fault = f"{quote(', '.join(names))} has no column for the target beside the input."
            raise self._fault(line, f"{fault} Add one, or correct data.input_field.")
        # A name that is blank, or that two columns have, could not be found again.
        *found, last = (
            names[n] if names[n].strip() and names.count(names[n]) == 1 else str(n + 1)
            for n in columns
        )
        self.layout = layout.model_copy(
            update={"inputs": found, "target": last, "header": has_header}
        )
        return columns

    def _find(self, line: int, names: Sequence[str], field: str) -> int:
        exact = [n for n, name in enumerate(names) if name == field]
        found = exact or [n for n, name in enumerate(names) if _key(name) == _key(field)]
        if len(found) == 1:
            return found[0]
        if not found and field in map(str, range(1, len(names) + 1)):
            return int(field) - 1
        fault = f"{len(found)} columns are" if found else "no column is"
        raise self._fault(
            line,
            f"{fault} called {quote(field)}. The columns are: {_listed(names)}. Give every file "
            "the same header, or set data.input_field, data.target_field and data.header.",
        )

    def _fault(self, line: int, message: str) -> UserError:
        return LineError(str(self.path), line, message)


def _is_header(first: Row, rest: Sequence[Row]) -> bool:
    """Whether the first row is unlike those below it."""
    if _recurs(first, rest):
        return False
    columns = [(cell, below) for cell, below in _columns(first, rest) if cell]
    if any(_stands_out(cell, below) for cell, below in columns):
        return True
    known = [set(cell.split()) <= set(" ".join(below).split()) for cell, below in columns]
    is_a_phrase = (len(cell.split()) > 2 for cell, _ in columns)
    if all(known) or any(a and b for a, b in zip(known, is_a_phrase, strict=True)):
        return False
    return all(_NAME.fullmatch(cell) for cell, _ in columns)


def _stands_out(cell: str, below: Sequence[str]) -> bool:
    """A word above numbers, or a new value above a few that each recur."""
    if _NUMBER.fullmatch(cell) or len(below) < 2:
        return False
    counts = Counter(below)
    is_closed = min(counts.values()) > 2 and cell not in counts
    return is_closed or all(map(_NUMBER.fullmatch, counts))


def _recurs(first: Row, rest: Sequence[Row]) -> bool:
    columns = _columns(first, rest)
    if len(rest) - len(columns[0][1]) > max(2, len(rest) // 50):  # Too often for joined files.
        return True
    return any(cell and below.count(cell) > 1 for cell, below in columns)


def _columns(first: Row, rest: Sequence[Row]) -> list[tuple[str, list[str]]]:
    """Each cell of the first row, with those below it in the rows that are not its copies."""
    keys = list(map(_key, first.cells))
    others = [row.cells for row in rest if list(map(_key, row.cells)) != keys]
    return [
        (cell.strip(), [cells[n].strip() for cells in others if n < len(cells)])
        for n, cell in enumerate(first.cells)
    ]


def _key(name: str) -> str:
    return " ".join(composed(name).casefold().split())


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quote, names[:50])) + ", …" * (len(names) > 50)


def _width(cells: Sequence[str]) -> int:
    """Without the empty cells that a spreadsheet leaves at the end."""
    return max(n for n, cell in enumerate(cells, start=1) if cell.strip())
