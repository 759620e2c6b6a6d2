"""Reading Sudoku grids, checking them against the rules, and shuffling them by their symmetries."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from sut.errors import UserError, quote

Grids = Int[np.ndarray, "grids 81"]  # Row by row, with 0 for a blank.
CELLS = 81
_PLACES = np.arange(CELLS).reshape(9, 9)
_BOXES = _PLACES.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)
UNITS = np.concatenate([_PLACES, _PLACES.T, _BOXES])  # The cells of each row, column and box.


def read_grids(texts: Sequence[str]) -> Grids:
    """A blank is `.` or `0`, and white space is ignored. Digits that clash are refused."""
    cells = "".join(map(_cells, texts)).replace(".", "0")
    grids = (np.frombuffer(cells.encode(), np.int8) - ord("0")).reshape(-1, CELLS)
    ranked = np.sort(grids[:, UNITS], axis=2)
    repeats = (ranked[..., 1:] == ranked[..., :-1]) & (ranked[..., 1:] > 0)
    for grid, unit, rank in np.argwhere(repeats)[:1]:
        kind = ("row", "column", "box")[unit // 9]
        raise UserError(
            f"{quote(texts[grid])} has the digit {ranked[grid, unit, rank]} more than once in "
            f"{kind} {unit % 9 + 1}. Correct the grid."
        )
    return grids


def read_solutions(texts: Sequence[str], puzzles: Grids | None = None) -> Grids:
    """Full grids, which keep the givens of any `puzzles`."""
    grids = read_grids(texts)
    for grid, cell in np.argwhere(grids == 0)[:1]:
        raise UserError(f"the answer {quote(texts[grid])} is blank at {_named(cell)}. Fill it in.")
    givens = grids if puzzles is None else puzzles
    for grid, cell in np.argwhere((givens > 0) & (givens != grids))[:1]:
        raise UserError(
            f"the answer {quote(texts[grid])} has {grids[grid, cell]} at {_named(cell)}, where "
            f"the puzzle gives {givens[grid, cell]}. Correct one of them."
        )
    return grids


def shuffled(puzzles: Grids, solutions: Grids, rng: np.random.Generator) -> tuple[Grids, Grids]:
    """Each pair takes its own of the 1.2 trillion symmetries.

    They permute the digits, the bands and stacks, and the lines within each, and may transpose.
    """
    count = len(puzzles)

    def permutations(size: int, *shape: int) -> Int[np.ndarray, "grids *shape size"]:
        return rng.permuted(np.tile(np.arange(size), (count, *shape, 1)), axis=-1)

    lines = 3 * permutations(3, 2)[..., None] + permutations(3, 2, 3)
    rows, columns = lines.reshape(count, 2, 9).swapaxes(0, 1)
    places = 9 * rows[:, :, None] + columns[:, None, :]
    places = np.where(rng.random((count, 1, 1)) < 0.5, places, places.swapaxes(1, 2))
    digits = np.pad(1 + permutations(9), ((0, 0), (1, 0)))

    def moved(grids: Grids) -> Grids:
        cells = np.take_along_axis(grids, places.reshape(count, CELLS), axis=1)
        return np.take_along_axis(digits, cells, axis=1)

    return moved(puzzles), moved(solutions)


def eased(puzzles: Grids, solutions: Grids, most: int, rng: np.random.Generator) -> Grids:
    """Each puzzle with from 0 to `most` of its blanks filled in, at random."""
    blanks_first = rng.random(puzzles.shape) + (puzzles > 0)
    rank = blanks_first.argsort(1).argsort(1)
    return np.where(rank < rng.integers(most + 1, size=(len(puzzles), 1)), solutions, puzzles)


def _cells(text: str) -> str:
    cells = "".join(text.split())
    if other := re.search(r"[^0-9.]", cells):
        raise UserError(
            f"{quote(text)} has {quote(other[0])}, which is no cell of a Sudoku. "
            "Write the digits 1 to 9, and . for a blank."
        )
    if len(cells) != CELLS:
        raise UserError(
            f"{quote(text)} has {len(cells)} cells, and a Sudoku has {CELLS}. "
            "Write the nine rows on one line, with . for a blank."
        )
    return cells


def _named(cell: int) -> str:
    return f"row {cell // 9 + 1}, column {cell % 9 + 1}"
