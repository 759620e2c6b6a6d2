"""One set of weights that decides connectivity in `⌈log₂ n⌉` rounds, by squaring a matrix.

There is a token for each entry `(i, j)`, a padding token for each path `i → k → j`, and a token for
each question. After round `r`, an entry says whether a path of up to `2^r` edges exists.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from sut.errors import UserError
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

MAX_NODES = 20  # Attention over n³ tokens takes time n⁶.
STREAM = s = Stream(
    **dict.fromkeys(["one", "entry", "i", "j", "k", "squares"], 1),
    **dict.fromkeys(["reached", "first", "second", "both", "found"], 1),
)


def _fetch(row: str, column: str, prefer: np.ndarray, value: str, out: str) -> Head:
    """Read `value` from the tokens whose `i` and `j` equal this token's `row` and `column`.

    A wrong coordinate costs at least 2 and `prefer` adds at most 1, so `prefer` only breaks ties.
    """
    return Head(
        query=np.vstack([4 * s[row], 4 * s[column], s["one"]]),
        key=np.vstack([s["i"], s["j"], prefer - 2 * s["squares"]]),
        value=s[value],
        out=s[out],
    )


TRANSFORMER = LoopedTransformer(
    # Every node reaches itself.
    prelude=[
        Layer(units=[is_zero(s["i"] - s["j"], s["one"], s["found"])]),
        Layer(units=[Units(s["found"] - s["reached"], s["reached"]), clear(s["found"])]),
    ],
    looped=[
        # A path checks both of its halves.
        Layer(
            [
                _fetch("i", "k", s["entry"], "reached", "first"),
                _fetch("k", "j", s["entry"], "reached", "second"),
            ],
            [
                Units(s["first"] + s["second"] - s["one"], s["both"]),
                *(clear(s[name]) for name in ("first", "second")),
            ],
        ),
        # An entry averages its paths that have both halves, or all of them if none has.
        Layer(
            [_fetch("i", "j", s["both"], "both", "found")],
            [
                Units(s["found"], s["reached"]),
                *(clear(s[name]) for name in ("reached", "both", "found")),
            ],
        ),
    ],
    coda=[Layer([_fetch("i", "j", s["entry"], "reached", "found")])],
)


def connected(
    edges: Bool[np.ndarray, "nodes nodes"],
    questions: Sequence[tuple[int, int]],
    rounds: int | None = None,
) -> Bool[np.ndarray, " questions"]:
    """For each `(start, goal)`, whether a path leads there."""
    n = len(edges)
    if n > MAX_NODES:
        raise UserError(f"the graph has {n} nodes. The most is {MAX_NODES}: it takes n³ tokens.")
    entries, paths = np.indices((n, n, 1)).reshape(3, -1), np.indices((n, n, n)).reshape(3, -1)
    i, j, k = np.hstack([entries, paths, np.array([(*q, 0) for q in questions]).T])
    bits, entry = np.pad(edges.ravel(), (0, len(i) - n**2)), np.arange(len(i)) < n**2
    x = s.states(len(i), one=1, entry=entry, i=i, j=j, k=k, squares=i**2 + j**2, reached=bits)
    x = TRANSFORMER(x, rounds_for(n) if rounds is None else rounds)
    return s.read(x, "found")[-len(questions) :, 0] > 0.5
