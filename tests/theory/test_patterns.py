"""The checker of the three conditions."""

import json
from itertools import pairwise, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sut.config import AttentionConfig
from sut.model.attention.connectivity import draw_masks
from sut.theory import patterns
from sut.theory.patterns import check, has_chain


def holding(found):
    return [condition["holds"] for condition in found["conditions"].values()]


def test_each_counterexample_breaks_one_condition(command):
    one_way = json.loads(command("theory", "pattern", "[[1,1],[0,1]]", "--json").out)
    assert (holding(one_way), one_way["s"]) == ([True, True, False], None)
    assert one_way["conditions"]["all_connected"]["witness"] == "token 1 never hears from token 0"
    result = command("theory", "pattern", "[[1,1],[1,1]], [[1,0],[1,0]]")
    assert result.out.count("FAILS") == 1
    assert "FAILS: token 1 does not attend to itself in mask 1" in result.out
    assert "s = 1; 4 and 2 connections" in result.out


@given(
    st.integers(1, 6), st.integers(1, 3), st.floats(0.1, 0.6), st.booleans(), st.integers(0, 999)
)
def test_against_brute_force(length, count, density, own_links, seed):
    masks = np.random.default_rng(seed).random((count, length, length)) < density
    masks |= np.eye(length, dtype=bool) & own_links
    tokens, links = range(length), masks.any(0)
    chained = any(all(links[b, a] for a, b in pairwise(x)) for x in permutations(tokens))
    reached, s = [{i} for i in tokens], None
    for layer in range(count * length):
        mask = masks[layer % count]
        reached = [reached[i].union(*(reached[j] for j in tokens if mask[i, j])) for i in tokens]
        s = s or (layer + 1 if all(len(x) == length for x in reached) else None)
    found = check(masks)
    assert holding(found) == [all(m[i, i] for m in masks for i in tokens), chained, bool(s)]
    assert found["s"] == s


@pytest.mark.parametrize(
    ("pattern", "length", "s"),
    [("strided", 64, 3), ("fixed", 64, 2), ("fixed", 61, 2), ("star", 64, 2), ("local", 64, 8)],
)
def test_the_layers_that_each_pattern_needs(pattern, length, s):
    found = check(draw_masks(AttentionConfig(pattern=pattern, pattern_width=8), length))
    assert (holding(found), found["s"]) == ([True] * 3, s)


def test_a_search_that_gives_up_says_unknown(monkeypatch):
    side = np.arange(12) < 5  # Five cannot alternate with seven.
    links = side[:, None] != side
    assert has_chain(links).holds is False
    monkeypatch.setattr(patterns, "SEARCH_BUDGET", 100)
    assert has_chain(links).holds is None


@pytest.mark.slow
def test_the_command_draws_and_refuses(command, refused, tmp_path):
    result = command(
        "theory", "pattern", "star", "--length=6", "--width=1", "--plot", tmp_path / "a.svg"
    )
    assert "# # . . # #\n" in result.out
    assert "mask 0: 26 connections" in (tmp_path / "a.svg").read_text()
    assert "one of: dense" in refused("theory", "pattern", "stars")
    assert "1024" in refused("theory", "pattern", "star", "--length", 5000)
