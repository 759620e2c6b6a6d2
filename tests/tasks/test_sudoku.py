"""Reading, checking and shuffling Sudokus."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sut.config.files import load_config
from sut.data.batching import Batch
from sut.errors import UserError
from sut.model import PADDING
from sut.tasks import make_task
from sut.tasks.sudoku.grids import eased, read_grids, read_solutions
from tests.sudokus import SOLVED, as_text, random_pairs


def task_of(folder, *settings):
    paths = [f"data.path={folder}", f"data.cache={folder.parent / 'cache'}"]
    return make_task(load_config("sudoku", [*paths, *settings]))


@given(st.integers(0, 2**32), st.integers(0, 81))
def test_symmetries_and_extra_givens_keep_the_rules(seed, most):
    puzzles, solutions = random_pairs(4, seed)
    easier = eased(puzzles, solutions, most, np.random.default_rng(seed))
    np.testing.assert_array_equal(read_solutions(list(map(as_text, solutions)), easier), solutions)
    np.testing.assert_array_equal(easier * (puzzles > 0), puzzles)
    assert ((easier > 0).sum(1) - (puzzles > 0).sum(1)).max() <= most
    assert len(set(map(as_text, solutions))) == 4


def test_the_spelling_of_a_grid_changes_neither_its_key_nor_its_score(puzzles):
    task, puzzle, answer = task_of(puzzles), "1" + "." * 80, as_text(SOLVED)
    keys = task.input_keys([puzzle, puzzle.replace(".", "0"), " ".join(puzzle), puzzle[::-1]])
    assert keys[0] == keys[1] == keys[2] != keys[3]
    assert task.score([" ".join(answer)], [answer])["accuracy"] == 1


def test_augmentation_moves_a_given_to_any_cell_and_digit_and_leaves_empty_rows(puzzles):
    task = task_of(puzzles, "data.sudoku.extra_givens=0")
    pair = task.encode_pairs(["1" + "." * 80] * 999, [as_text(SOLVED)] * 999)
    batch = task.augment(Batch(*map(np.array, pair)).padded_to(1000), np.random.default_rng(0))
    assert (np.array(batch)[:, -1] == PADDING).all()
    grids = read_grids(["".join(task.spell(ids)) for ids in batch.source[:-1]])
    read_solutions(list(map(task.decode, batch.target[:-1])), grids)
    assert ((grids > 0).sum(1) == 1).all()
    assert (len(set(grids.argmax(1))), len(set(grids.max(1)))) == (81, 9)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("." * 80, "has 80 cells"),
        ("." * 82, "has 82 cells"),
        ("x" + "." * 80, "has 'x'"),
        ("\u0663" + "." * 80, "no cell of a Sudoku"),
        ("." * 9 + "7.......7" + "." * 63, "digit 7 more than once in row 2"),
        ("..5" + "." * 71 + "5......", "digit 5 more than once in column 3"),
        ("." * 70 + "9" + "." * 9 + "9", "digit 9 more than once in box 9"),
    ],
)
def test_a_bad_puzzle_is_refused(text, fault):
    with pytest.raises(UserError, match=fault):
        make_task(load_config("sudoku")).encode(text)


def test_zeros_and_spaces_make_no_difference():
    task, text = make_task(load_config("sudoku")), as_text(random_pairs(1, 0)[0][0])
    assert task.encode(" ".join(text.replace(".", "0"))) == task.encode(text)


def test_without_a_valid_file_some_of_train_is_held_out_and_each_source_is_a_split(puzzles):
    task = task_of(puzzles, "data.valid_fraction=0.2")
    assert task.prepare()["kept"] == 16
    found = {name: task.held_out(name).inputs for name in ("valid", *task.test_splits)}
    assert {name: len(x) for name, x in found.items()} == {
        "valid": 4,
        "test": 4,
        "easy": 1,
        "hard": 3,
    }
    assert found["easy"] + found["hard"] == found["test"]

    (puzzles / "valid.csv").write_bytes((puzzles / "test.csv").read_bytes())
    task = task_of(puzzles)
    assert (task.prepare()["kept"], task.held_out("valid").inputs) == (20, found["test"])


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(
    ("puzzle", "answer", "fault"),
    [
        ("2" + "." * 80, as_text(SOLVED), "has 1 at row 1, column 1, where the puzzle gives 2"),
        ("." * 81, as_text(SOLVED)[:-1] + ".", "is blank at row 9, column 9"),
        ("." * 81, "1.23457E+80", "has 'E'"),
        ("11" + "." * 79, as_text(SOLVED), "more than once in row 1"),
    ],
)
def test_a_bad_row_is_named_by_its_line(puzzles, split, puzzle, answer, fault):
    lines = (path := puzzles / f"{split}.csv").read_text().splitlines()
    path.write_text("\n".join([*lines[:2], f"easy,{puzzle},{answer},0", *lines[2:]]))
    with pytest.raises(UserError, match=f"{split}.csv, line 3: .*{fault}"):
        task_of(puzzles).prepare()
