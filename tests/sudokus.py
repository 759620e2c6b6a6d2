"""Small Sudoku files, made from one pattern."""

import numpy as np

from sut.tasks.sudoku.grids import shuffled

_ROW, _COLUMN = np.divmod(np.arange(81), 9)
SOLVED = (3 * _ROW + _ROW // 3 + _COLUMN) % 9 + 1


def as_text(grid):
    return "".join(map(str, grid)).replace("0", ".")


def random_pairs(count, seed):
    rng, solutions = np.random.default_rng(seed), np.tile(SOLVED, (count, 1))
    return shuffled(solutions * (rng.random(solutions.shape) < 0.5), solutions, rng)


def write_puzzles(folder):
    folder.mkdir()
    for seed, (split, count) in enumerate({"train": 20, "test": 4}.items()):
        pairs = enumerate(zip(*random_pairs(count, seed), strict=True))
        rows = [
            f"{'hard' if n % 4 else 'easy'},{as_text(x)},{as_text(y)},0\n" for n, (x, y) in pairs
        ]
        (folder / f"{split}.csv").write_text("source,question,answer,rating\n" + "".join(rows))
    return folder
