"""The hand-set constructions of logarithmic depth, against direct simulation and search."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sut import UserError
from sut.tasks.synthetic.automaton import Automaton, a5, read_automaton
from sut.theory.layers import rounds_for
from sut.theory.reachability import connected
from sut.theory.regular import Recogniser

PARITY = "even even 0\neven odd 1\nodd odd 0\nodd even 1\nodd\n"


def simulate(automaton, word):
    states = [0]
    for symbol in word:
        states.append(automaton.next_state[states[-1], symbol])
    return states


@settings(max_examples=30)
@given(st.integers(1, 7), st.integers(0, 40), st.integers(0, 999))
@example(count=7, length=1024, seed=1)
def test_random_automata(count, length, seed):
    rng = np.random.default_rng(seed)
    # Half are permutations, which never forget a symbol.
    moves = rng.integers(count, size=(count, 3))
    moves = rng.random((count, 3)).argsort(0) if seed % 2 else moves
    automaton = Automaton([""] * count, [""] * 3, moves, rng.random(count) < 0.5)
    word = rng.integers(3, size=length)
    states, accepted = Recogniser(automaton)(word)
    assert states.tolist() == simulate(automaton, word)
    assert (accepted == automaton.accepting[states]).all()


@pytest.mark.parametrize("length", [2, 5, 64])
def test_one_round_fewer_misses_the_first_symbol(length, tmp_path):
    (tmp_path / "parity").write_text(PARITY)
    recognise, word = Recogniser(read_automaton(tmp_path / "parity")), [1, *[0] * (length - 1)]
    assert recognise(word).accepted[-1]
    assert not recognise(word, rounds_for(length) - 1).accepted[-1]


def test_a5_is_a_group_that_does_not_commute_and_is_recognised():
    group = a5()
    table, word = group.next_state, np.random.default_rng(0).integers(60, size=100)
    assert table.shape == (60, 60)
    assert (table[table] == table[:, table]).all()
    assert (table != table.T).any()
    assert Recogniser(group)(word).states.tolist() == simulate(group, word)


@settings(max_examples=30)
@given(st.integers(1, 8), st.floats(0.5, 2), st.integers(0, 999))
def test_random_graphs(nodes, degree, seed):
    edges = np.random.default_rng(seed).random((nodes, nodes)) < degree / nodes
    expected = []
    for start in range(nodes):
        queue = [start]
        for node in queue:
            queue += [other for other in np.flatnonzero(edges[node]) if other not in queue]
        expected += [goal in queue for goal in range(nodes)]
    assert connected(edges, list(np.ndindex(nodes, nodes))).tolist() == expected


@pytest.mark.parametrize("nodes", [4, 6, 8])
def test_one_round_fewer_does_not_reach_the_end_of_a_path(nodes):
    path, questions = np.eye(nodes, k=1, dtype=bool), [(0, nodes - 1), (nodes - 1, 0)]
    assert connected(path, questions).tolist() == [True, False]
    assert connected(path, questions, rounds_for(nodes) - 1).tolist() == [False, False]


def test_the_commands(command, refused, tmp_path):
    (tmp_path / "parity").write_text("\ufeff" + PARITY.replace(" ", ";").replace("\n", "\r\n\r\n"))
    assert command("theory", "automaton", tmp_path / "parity", stdin=b"1 0 0\n\n").out == (
        "accepted in state odd after 2 rounds; direct simulation agrees\n"
        "rejected in state even after 0 rounds; direct simulation agrees\n"
    )
    assert command("theory", "graph", "--rounds", 1, stdin=b"0?3 0>1 1>2 2>3\n").out == (
        "no after 1 round; breadth-first search DISAGREES\n"
    )
    assert "The last is 19" in refused("theory", "graph", stdin=b"0?99")
    assert "line 1: '2' is not known" in refused("theory", "automaton", "A5", stdin=b"2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from to symbol\n" + PARITY, "'from' has no move.*header"),
        ("Parity\n" + PARITY, "line 1: 'Parity' is no state"),
        (PARITY + "odd odd 1", "line 6: 'odd' already has a move"),
        ("", "0 states"),
    ],
)
def test_a_bad_automaton_is_refused(text, message, tmp_path):
    (tmp_path / "automaton").write_text(text)
    with pytest.raises(UserError, match=message):
        read_automaton(tmp_path / "automaton")
