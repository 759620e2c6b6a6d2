"""The rows of a table's file. DuckDB parses delimited text and Parquet.

Its sniffer is not used: it takes every row before a ragged one for a title, and drops them. The
separator is instead the one with which its strict parser finds a table.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import duckdb

from sut.data.json_records import Record, json_records
from sut.errors import LineError, UserError, first_line, quote
from sut.system.text import line_ending, open_text

SEPARATORS = ("\t", ",", ";", "|")
SAMPLED_ROWS = 1000
SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can escape one, but UTF-8 cannot hold it.
_PARQUET_ROWS = 64  # Fetched at once. Each may be a book.
# What is fetched for a column of each type. Any other is fetched as text.
_PARQUET_CELLS = {"blob": "#{}", **dict.fromkeys(("list", "array", "struct", "map"), "[]")}
_MAX_COLUMNS, _SPARE_COLUMNS = 4096, 8
_OFFLINE: Any = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
# DuckDB would end a row at a carriage return, so this noncharacter stands in for one.
_HIDDEN_RETURN = "\ufdd0"
_CLOSE_QUOTES = (
    "close each quoted cell, and double any quotation mark within one. If such marks are only "
    "text, set data.quoted=false."
)


class Row(NamedTuple):
    line: int  # On which it begins. Parquet's rows are just counted.
    cells: Sequence[str]


class Dialect(NamedTuple):
    """What is None is found from the file."""

    separator: str | None = None
    quoted: bool | None = None
    breaks_ties: bool = False  # As runs did that were stored without their provenance.


def has_records(path: Path) -> bool:
    """Whether each value comes with the name of its field."""
    name = path.name.lower().removesuffix(".gz")
    return name.endswith((".jsonl", ".ndjson", ".json", ".parquet"))


def read_records(path: Path) -> Iterator[Record]:
    return _parquet_records(path) if path.suffix.lower() == ".parquet" else json_records(path)


def read_rows(path: Path, dialect: Dialect) -> Iterator[Row]:
    """Those with any text."""
    with _workspace(path) as (database, folder):
        text = _DelimitedText(path, folder / "table", database)
        separator = dialect.separator or text.separator(dialect)
        quoted = dialect.quoted
        if quoted is None:
            quoted = separator != "\t" or text.has_quoted_cells(dialect.breaks_ties)
        try:
            yield from text.rows(separator, quoted)
        except duckdb.InvalidInputException as error:
            raise text.first_fault(separator, quoted) or error from None


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


@contextmanager
def _workspace(path: Path) -> Iterator[tuple[duckdb.DuckDBPyConnection, Path]]:
    """DuckDB gets a name of ours, since it would take `[` or `*` in the user's for a pattern."""
    try:
        with TemporaryDirectory() as folder, duckdb.connect(config=_OFFLINE) as database:
            database.execute("SET enable_progress_bar = false")
            yield database, Path(folder)
    except (duckdb.Error, OSError) as error:
        raise UserError(f"cannot read {path}: {first_line(error)}. Check the file.") from error


def _fetched(
    result: duckdb.DuckDBPyConnection, rows: int = SAMPLED_ROWS
) -> Iterator[tuple[Any, ...]]:
    return chain.from_iterable(iter(lambda: result.fetchmany(rows), []))


def _lines(path: Path) -> Iterator[str]:
    with open_text(path, newline=line_ending(path)) as file:
        for line in file:
            # Files that were joined have a byte-order mark at the start of each.
            yield line.removeprefix("\ufeff").rstrip("\r\n")


class _DelimitedText:
    """A copy of the file with one kind of line ending, which the strict parser insists on."""

    def __init__(self, path: Path, copy: Path, database: duckdb.DuckDBPyConnection) -> None:
        self._path, self._copy, self._database = path, copy, database
        self._has_quotes = self._has_doubled_quotes = False
        with copy.open("w", encoding="utf-8", newline="") as file:
            for line in _lines(path):
                file.write(line.replace("\r", _HIDDEN_RETURN) + "\n")
                self._has_quotes |= '"' in line
                self._has_doubled_quotes |= '""' in line
        with copy.open(encoding="utf-8") as file:
            self._head = list(islice(file, SAMPLED_ROWS))
            file.seek(0)
            # DuckDB skips blank lines and numbers none, so they are counted here.
            self._last_line, self._blank_lines = 0, set()
            for self._last_line, line in enumerate(file, start=1):
                if line == "\n":
                    self._blank_lines.add(self._last_line)

    def rows(self, separator: str, quoted: bool) -> Iterator[Row]:
        line, blank_lines = 1, self._blank_lines
        for padded in _fetched(self._parse(separator, quoted)):
            while line in blank_lines:
                line += 1
            cells = padded[: padded.index(None)] if padded[-1] is None else padded
            text = "".join(cells)
            if _HIDDEN_RETURN in text:
                cells = tuple(cell.replace(_HIDDEN_RETURN, "\r") for cell in cells)
                text = "".join(cells)
            if text.strip():
                yield Row(line, cells)
            line += 1 + text.count("\n")
        # DuckDB says nothing of a quoted cell that is still open at the end of the file.
        unread = range(line, self._last_line + 1)
        if lost := next((n for n in unread if n not in blank_lines), None):
            raise LineError(str(self._path), lost, f"this row cannot be read: {_CLOSE_QUOTES}")

    def separator(self, dialect: Dialect) -> str:
        """Of those that divide most rows, the first to divide any, and then to divide all alike."""
        present = [x for x in SEPARATORS if any(x in line for line in self._head)]
        ranks = {x: rank for x in present if (rank := self._rank(x, dialect.quoted))}
        if "\t" in ranks and ".csv" not in self._path.name.lower():
            return "\t"
        best = [x for x, rank in ranks.items() if rank == min(ranks.values())]
        if len(best) > 1 and not dialect.breaks_ties:
            raise UserError(
                f"{self._path} is a table with either {' or '.join(map(quote, best))} between its "
                "cells. Set data.separator to the right one."
            )
        # Where none fits, reading with the likeliest finds the row that is at fault.
        likeliest = (x for line in self._head for x in present if x in line)
        return next(chain(best, likeliest, ","))

    def has_quoted_cells(self, breaks_ties: bool) -> bool:
        """Spreadsheets quote cells of a TSV file, but to scripts a quotation mark is only text."""
        if not self._has_quotes:
            return False
        try:
            rows = self.rows("\t", quoted=True)
            broken = [row for row in rows if any("\n" in cell for cell in row.cells)]
        except (duckdb.InvalidInputException, LineError):
            return False
        if not broken or self._has_doubled_quotes:
            return True
        lines = [(row, "\t".join(row.cells).split("\n")) for row in broken]
        if any(x.count("\t") + 1 != len(row.cells) for row, xs in lines for x in xs):
            return True  # As plain text, the table would be ragged.
        if breaks_ties or any(len(xs) > 2 for _, xs in lines):
            return False  # Two stray marks have whole rows between them.
        raise LineError(
            str(self._path),
            broken[0].line,
            "this quotation mark may be text, or may open a cell of two lines. "
            "Set data.quoted to false for the first, or to true for the second.",
        )

    def first_fault(self, separator: str, quoted: bool) -> LineError | None:
        self._parse(separator, quoted, store_rejects=True).fetchall()
        query = "SELECT line_byte_position, error_type FROM reject_errors ORDER BY 1"
        if not (fault := self._database.execute(query).fetchone()):
            return None
        with self._copy.open("rb") as file:
            line = 1 + file.read(fault[0]).count(b"\n")
        advice = (
            f"it has too many cells. Correct it, or quote a cell that holds {quote(separator)}."
            if fault[1] == "TOO MANY COLUMNS"
            else _CLOSE_QUOTES
        )
        return LineError(str(self._path), line, f"this row cannot be read: {advice}")

    def _rank(self, separator: str, quoted: bool | None) -> tuple[int, bool] | None:
        """The line where the table begins, and whether it is ragged. None if there is no table."""
        for quoting in [True, False][: 1 + (separator == "\t")] if quoted is None else [quoted]:
            try:
                rows = list(islice(self.rows(separator, quoting), SAMPLED_ROWS))
            except (duckdb.InvalidInputException, LineError):
                continue
            if start := next((row.line for row in rows if filled(row.cells) > 1), None):
                widths = Counter(len(row.cells) for row in rows if row.line >= start)
                if 2 * (widths.total() - widths[1]) > max(widths.total(), len(rows) - 5):
                    return start, len(widths) > 1
        return None

    def _parse(self, separator: str, quoted: bool, **options: Any) -> duckdb.DuckDBPyConnection:
        """A cell that a row lacks is None, and an empty one is empty."""
        widest = max((line.count(separator) for line in self._head), default=0)
        columns = range(min(2 * widest + _SPARE_COLUMNS, _MAX_COLUMNS))
        longest = max(self._copy.stat().st_size + 1, 2**16)
        options |= {
            "auto_detect": False,
            "header": False,
            "columns": {f"c{n}": "VARCHAR" for n in columns},
            "delim": separator,
            "quote": '"' * quoted,
            "escape": '"' * quoted,
            "new_line": r"\n",
            "nullstr": "\n",
            "allow_quoted_nulls": False,
            "null_padding": True,
            "parallel": False,
            "max_line_size": min(longest, 2**26),
            "buffer_size": min(longest, 2**26),
        }
        named = "".join(f", {name} = ${name}" for name in options)
        query = f"SELECT * FROM read_csv($path{named})"
        return self._database.execute(query, {"path": str(self._copy), **options})


def _parquet_records(path: Path) -> Iterator[Record]:
    with _workspace(path) as (database, folder):
        (link := folder / "table.parquet").symlink_to(path.absolute())
        # Or each thread would hold a whole group of rows in memory, which can be gigabytes.
        database.execute("SET threads = 1; SET disable_parquet_prefetching = true")
        table = database.read_parquet(str(link))
        kinds = enumerate(table.types, start=1)
        cells = (_PARQUET_CELLS.get(kind.id, "#{}::VARCHAR").format(n) for n, kind in kinds)
        result = database.execute(f"SELECT {', '.join(cells)} FROM read_parquet(?)", [str(link)])
        for number, values in enumerate(_fetched(result, _PARQUET_ROWS), start=1):
            yield number, dict(zip(table.columns, map(_decoded, values), strict=True))


def _decoded(value: object) -> object:
    """Some writers of Parquet type text as binary. Other bytes stay, and are refused if read."""
    with suppress(UnicodeDecodeError):
        return value.decode() if isinstance(value, bytes) else value
    return value
