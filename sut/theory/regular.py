"""One set of weights that recognises an automaton's language in `⌈log₂ n⌉` rounds.

After round `r`, a token holds the function from state to state of the `2^r` symbols that end at it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from sut.errors import UserError
from sut.tasks.synthetic.automaton import Automaton
from sut.theory.layers import (
    Head,
    Layer,
    LoopedTransformer,
    Stream,
    Units,
    clear,
    is_zero,
    rounds_for,
)

MAX_SYMBOLS = 16_384  # Attention takes quadratic time.


class Recognised(NamedTuple):
    """For each prefix, from the empty one to the whole word."""

    states: Int[np.ndarray, " prefixes"]
    accepted: Bool[np.ndarray, " prefixes"]


class Recogniser:
    def __init__(self, automaton: Automaton) -> None:
        count = len(automaton.states)
        self.stream = Stream(one=1, index=1, square=1, stride=1, own=count, left=count, accepted=1)
        # The last row is the start token's, and changes no state.
        self.embedding = np.vstack([automaton.next_state.T, np.arange(count)])
        self.transformer = LoopedTransformer([], [self._compose()], [self._accept(automaton)])

    def __call__(self, word: Sequence[int], rounds: int | None = None) -> Recognised:
        if len(word) > MAX_SYMBOLS:
            raise UserError(f"the word has {len(word):,} symbols. The most is {MAX_SYMBOLS:,}.")
        index, own = np.arange(len(word) + 1), self.embedding[[-1, *word]]
        x = self.stream.states(len(index), one=1, stride=1, index=index, square=index**2, own=own)
        x = self.transformer(x, rounds_for(len(word)) if rounds is None else rounds)
        states, accepted = (self.stream.read(x, name)[:, 0] for name in ("own", "accepted"))
        return Recognised(states.astype(int), accepted == 1)

    def _compose(self) -> Layer:
        s = self.stream
        one, own, left, count = s["one"], s["own"], s["left"], len(s["own"])
        # 2aj − j² is highest at the j nearest to a, so an index before the word finds the start.
        look_back = Head(
            query=np.vstack([2 * (s["index"] - s["stride"]), -one]),
            key=np.vstack([s["index"], s["square"]]),
            value=own,
            out=left,
            causal=True,
        )
        # own[left[q]] is the sum of own[p] − own[p − 1] over p ≤ left[q]. Where p is past
        # left[q], the gate is below −own, and both units of the pair are off.
        q, p = np.divmod(np.arange(count**2), count)
        gate, before = count * (left[q] - p[:, None] * one), np.vstack([0 * one, own[:-1]])
        look_up = [Units(gate + own[p], own[q]), Units(gate + before[p], -own[q])]
        double = Units(s["stride"], s["stride"])
        return Layer([look_back], [*look_up, clear(own), clear(left), double])

    def _accept(self, automaton: Automaton) -> Layer:
        s, accepting = self.stream, np.flatnonzero(automaton.accepting)
        distances = s["own"][:1] - accepting[:, None] * s["one"]
        return Layer(units=[is_zero(distances, s["one"], s["accepted"].repeat(len(accepting), 0))])
