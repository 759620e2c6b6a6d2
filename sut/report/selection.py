"""Which splits a report sweeps, and which examples it takes from them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sut.inference.splits import Split
from sut.inference.tracing import Trace
from sut.tasks import Task

_HANDY_LENGTH = 24  # Long enough to show a pattern, and short enough for a column of a paper.
_THINNING, _MIN_THINNED = 4, 100

Levels = Float[np.ndarray, " examples"]  # Of difficulty.


class Line(NamedTuple):
    origin: str
    text: str
    reference: str | None = None
    length: int = 0


def by_difficulty(levels: Mapping[str, Levels]) -> list[str]:
    """The splits after the first, easiest first."""
    return sorted(list(levels)[1:], key=lambda name: levels[name].mean())


def harder_splits(levels: Mapping[str, Levels], most_in_training: float | None) -> list[str]:
    """Of those clearly harder than the first, the middle one and the hardest."""
    first = next(iter(levels.values()))
    least = first.mean() + first.std() / 2
    harder = [name for name in by_difficulty(levels) if levels[name].mean() > least]
    if most_in_training is not None:
        harder = [name for name in harder if levels[name].mean() > most_in_training] or harder
    return list(dict.fromkeys([harder[(len(harder) - 1) // 2], harder[-1]])) if harder else []


def thinned(split: Split, traces: Sequence[Trace], task: Task) -> Split:
    """A quarter of the examples, with the same share of errors and the same spread of depths."""

    def rank(place: int) -> tuple[bool, float]:
        trace, reference = traces[place], split.references[place]
        wrong = not task.scored_by_likelihood and task.judge(trace.output, reference).wrong
        return bool(wrong), trace.first_stack.depths.mean()

    order = sorted((place for place, ids in enumerate(split.ids) if ids), key=rank)
    count = max(len(order) // _THINNING, min(len(order), _MIN_THINNED))
    kept = sorted(order[(2 * n + 1) * len(order) // (2 * count)] for n in range(count))
    return Split(  # A new one, since what is known of the whole may not hold for a part.
        split.name,
        split.size,
        inputs=[split.inputs[place] for place in kept],
        references=[split.references[place] for place in kept],
        ids=[split.ids[place] for place in kept],
        seen_in_training=task.seen_in_training([split.inputs[place] for place in kept]),
    )


def browsable_lines(splits: Sequence[Split], count: int) -> list[Line]:
    """An input of a handy length, the longest, then a random one from each split in turn."""
    rng = np.random.default_rng(0)
    turns = [
        (turn, Line(split.name, split.inputs[place], split.references[place], len(ids)))
        for split in splits
        for turn, place in enumerate(rng.permutation(len(split.ids)))
        if (ids := split.ids[place])
    ]
    lines = [line for _, line in sorted(turns, key=lambda pair: pair[0])]
    lines.insert(0, lines.pop(np.argmax([line.length for line in lines])))
    lines.insert(0, lines.pop(np.argmin([abs(line.length - _HANDY_LENGTH) for line in lines])))
    return lines[:count]
