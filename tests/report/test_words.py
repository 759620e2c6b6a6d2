from types import SimpleNamespace

import numpy as np

from sut.report.words import words_by_depth


def stack(tokens, depths):
    return SimpleNamespace(tokens=tokens.split(), depths=np.array(depths))


def test_pieces_join_into_words_and_rare_words_are_left_out():
    stacks = [stack("<s> ▁un know n , ▁the", [1, 4, 3, 2, 2, 1])] * 3 + [stack("▁once", [9])]
    assert [tuple(x.values()) for x in words_by_depth(stacks)[:2]] == [
        ("unknown", 3, 3),
        (",", 3, 2),
    ]
    assert {x["word"] for x in words_by_depth(stacks)} == {"unknown", ",", "the", "<s>"}


def test_whole_words_stay_apart_and_only_both_ends_are_listed():
    found = words_by_depth([stack(" ".join(f"w{n}" for n in range(30)), range(30))] * 3)
    assert [x["mean"] for x in found] == [*range(29, 19, -1), *range(9, -1, -1)]
