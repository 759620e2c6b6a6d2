"""Reading a back-off model in the ARPA format."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sut.errors import LineError, UserError, quote
from sut.system.text import composed, read_lines
from sut.theory.ngram_model import NGramModel, check_size

START, END = "<s>", "</s>"
_LOG_OF_ZERO = -99


class _Entry(NamedTuple):
    line: int
    words: list[str]
    probability: float
    back_off: float


def read_arpa(path: Path) -> tuple[NGramModel, float]:
    """The model with each distribution rescaled to sum to 1, and the largest error of a sum."""
    sections = _read_sections(path)
    words = (entry.words[0] for entry in sections[0])
    symbols = list(dict.fromkeys(word for word in words if word not in (START, END)))
    ids = {word: n for n, word in enumerate(symbols)} | dict.fromkeys((START, END), len(symbols))
    table, back_off = np.zeros(len(symbols) + 1), np.ones(())
    for order, entries in enumerate(sections, start=1):
        table = back_off[..., None] * table
        back_off = np.ones((len(symbols) + 1,) * order)
        for line, gram, probability, weight in entries:
            for word in (word for word in gram if word not in ids):
                raise LineError(str(path), line, f"{quote(word)} is not among the 1-grams. Add it.")
            index = tuple(ids[word] for word in gram)
            if gram[-1] != START and END not in gram[:-1]:
                table[index] = probability
            if END not in gram:
                back_off[index] = weight
    totals = table.sum(-1, keepdims=True)
    if not totals.all():
        raise UserError(f"{path} gives some history no outcome at all. Check its back-off weights.")
    return NGramModel(symbols, table / totals), float(abs(totals - 1).max())


def _read_sections(path: Path) -> list[list[_Entry]]:
    sizes: list[int] = []
    sections: list[list[_Entry]] = []
    for number, line in _body(path):
        if not sections and (found := re.fullmatch(r"ngram\s+\d+\s*=\s*(\d{1,12})", line.lower())):
            sizes.append(int(found[1]))
        elif line.lower() == f"\\{len(sections) + 1}-grams:" and len(sections) < len(sizes):
            check_size(sizes[0] - 2, len(sizes))
            sections.append([])
        elif sections and len(sections[-1]) < sizes[len(sections) - 1]:
            sections[-1].append(_entry(path, number, line, len(sections)))
        else:
            raise LineError(str(path), number, f"the header has no place for {quote(line)}.")
    if not sections or list(map(len, sections)) != sizes:
        raise UserError(
            f"{path} lacks \\data\\, or n-grams that it counts. Give a whole ARPA file."
        )
    return sections


def _body(path: Path) -> Iterator[tuple[int, str]]:
    """The format allows any text before `\\data\\` and after `\\end\\`."""
    begun = False
    for number, line in enumerate((composed(x).strip(" \t") for x in read_lines(path)), start=1):
        if line.lower() == "\\end\\":
            return
        if begun and line:
            yield number, line
        begun |= line.lower() == "\\data\\"


def _entry(path: Path, number: int, line: str, order: int) -> _Entry:
    first, *fields = re.split(r"[ \t]+", line)
    try:
        logs = [float(field) for field in (first, *(fields[order:] or ["0"]))]
    except ValueError:
        logs = []
    if len(fields) < order or len(logs) != 2 or not all(x < -_LOG_OF_ZERO for x in logs):
        fault = f"is not a log-probability, {order} words and perhaps a back-off weight."
        raise LineError(str(path), number, f"{quote(line)} {fault} Correct it.")
    return _Entry(number, fields[:order], *(10**x if x > _LOG_OF_ZERO else 0 for x in logs))
