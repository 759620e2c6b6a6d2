"""A user's own attention masks, kept in a config as text so that a run needs no other file."""

import os
import re
from functools import lru_cache
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from sut.defaults import PATTERNS
from sut.errors import LineError, UserError, quote
from sut.system.text import read_text

MAX_MASK_TOKENS, MAX_MASKS = 1024, 16
_MAX_BYTES = 2**25
_INLINE = re.compile(r"[01\s,/\[\]]+")
_ROW_END, _BETWEEN_CELLS = re.compile(r"[/\]]"), re.compile(r'[\s,;"\[]+')
_CELL = re.compile(r"([01])(?:\.0*)?(?:e\+?0+)?")


def read_pattern(text: str) -> str:
    """A name stays a name. Masks, inline or in a file, become rows with `/` between them."""
    if text in PATTERNS:
        return text
    if _INLINE.fullmatch(text):
        return _parse(text, "the masks")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for an unknown user.)
    if not path.is_file():
        raise ValueError(f"Give the path of a file of masks, or one of: {', '.join(PATTERNS)}")
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} has over {_MAX_BYTES:,} bytes. Give fewer or smaller masks.")
    return _parse(read_text(path), str(path))


@lru_cache(maxsize=4)
def own_masks(pattern: str) -> Bool[np.ndarray, "masks queries keys"] | None:
    """Of what `read_pattern` gave. None for a name."""
    if pattern in PATTERNS:
        return None
    size = len(pattern.partition("/")[0])
    digits = np.frombuffer(pattern.replace("/", "").encode(), np.uint8)
    return digits.reshape(-1, size, size) == ord("1")


def _parse(text: str, origin: str) -> str:
    rows: list[str] = []
    for number, line in enumerate(text.lower().split("\n"), start=1):
        for row in filter(None, map(_digits, _ROW_END.split(line))):
            if row.strip("01"):
                fault = "is not a row of 0s and 1s. Correct it, or remove it if it is a title."
                raise LineError(origin, number, f"{quote(line)} {fault}")
            rows.append(row)
            if len(row) != len(rows[0]):
                fault = f"this row has {len(row)} cells and the first has {len(rows[0])}."
                raise LineError(origin, number, f"{fault} Make them equal.")
    size = len(rows[0]) if rows else 0
    if not rows or len(rows) % size:
        raise UserError(
            f"{origin}: {len(rows)} rows of {size} cells do not make square masks. Give each mask "
            "a row for each token, one mask after another."
        )
    if size > MAX_MASK_TOKENS or len(rows) > MAX_MASKS * size:
        raise UserError(f"{origin}: give at most {MAX_MASKS} masks of {MAX_MASK_TOKENS} tokens.")
    return "/".join(rows)


def _digits(row: str) -> str:
    """Cells may be written as NumPy or a spreadsheet would, such as `1.0e+00` or `TRUE`."""
    cells = _BETWEEN_CELLS.split(row.replace("true", "1").replace("false", "0"))
    return "".join(found[1] if (found := _CELL.fullmatch(cell)) else cell for cell in cells)
