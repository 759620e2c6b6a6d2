"""Deterministic finite automata: the group A5, or one from a file."""

from itertools import combinations, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from sut.errors import LineError, UserError, quote
from sut.system.text import read_text
from sut.tasks.synthetic.task import words

MAX_STATES, MAX_SYMBOLS = 128, 1024
_MAX_BYTES = 2**24


class Automaton(NamedTuple):
    """It starts in state 0."""

    states: list[str]
    alphabet: list[str]
    next_state: Int[np.ndarray, "states alphabet"]
    accepting: Bool[np.ndarray, " states"]

    def run(self, symbols: Int[np.ndarray, "words length"]) -> Int[np.ndarray, "words length"]:
        """The state after each symbol."""
        states = np.zeros((len(symbols), symbols.shape[1] + 1), np.int32)
        for place, column in enumerate(symbols.T):
            states[:, place + 1] = self.next_state[states[:, place], column]
        return states[:, 1:]

    def as_text(self) -> str:
        moves = [
            f"{state} {self.states[to]} {symbol}\n"
            for state, row in zip(self.states, self.next_state, strict=True)
            for symbol, to in zip(self.alphabet, row, strict=True)
        ]
        return "".join(moves + [f"{self.states[n]}\n" for n in np.flatnonzero(self.accepting)])


def a5() -> Automaton:
    """The even permutations of five things, applied left to right. It accepts the identity."""
    group = [
        p for p in permutations(range(5)) if sum(a > b for a, b in combinations(p, 2)) % 2 == 0
    ]
    products = [[group.index(tuple(q[i] for i in p)) for q in group] for p in group]
    names = ["".join(map(str, p)) for p in group]
    return Automaton(names, names, np.array(products), np.arange(len(group)) == 0)


def read_automaton(path: Path) -> Automaton:
    """A line is `FROM TO SYMBOL`, or an accepting state alone. The first `FROM` is the start."""
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} has over {_MAX_BYTES:,} bytes, too many for an automaton.")
    moves: dict[tuple[str, str], str] = {}
    accepting: dict[str, int] = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        match words(line):
            case []:
                pass
            case [state]:
                accepting[state] = number
            case [state, to, symbol] if moves.setdefault((state, symbol), to) == to:
                pass
            case [state, _, symbol]:
                fault = f"{quote(state)} already has a move on {quote(symbol)}. Keep one of them."
                raise LineError(str(path), number, fault)
            case _:
                fault = "is neither FROM TO SYMBOL nor one state. Remove it if it is a title."
                raise LineError(str(path), number, f"{quote(line)} {fault}")
    states = list(dict.fromkeys([*(state for state, _ in moves), *moves.values()]))
    alphabet = list(dict.fromkeys(symbol for _, symbol in moves))
    if not moves or len(states) > MAX_STATES or len(alphabet) > MAX_SYMBOLS:
        raise UserError(
            f"{path} has {len(states)} states and {len(alphabet)} symbols. "
            f"Give from 1 to {MAX_STATES} states, and up to {MAX_SYMBOLS} symbols."
        )
    for state in accepting.keys() - set(states):
        fault = f"{quote(state)} is no state. Remove the line if it is a title."
        raise LineError(str(path), accepting[state], fault)
    for state, symbol in ((q, a) for q in states for a in alphabet if (q, a) not in moves):
        raise UserError(
            f"{path}: state {quote(state)} has no move on {quote(symbol)}. Add the line "
            "FROM TO SYMBOL, or remove a title or header."
        )
    table = [[states.index(moves[state, symbol]) for symbol in alphabet] for state in states]
    return Automaton(states, alphabet, np.array(table), np.isin(states, list(accepting)))
