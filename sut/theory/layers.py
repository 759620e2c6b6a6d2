"""A Transformer whose weights are set by hand: attention and ReLU layers on a residual stream.

It runs in float64 and has no norm, so that whole numbers, and ties between scores, stay exact.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sut.model.attention.normalisers import hardmax

States = Float[np.ndarray, "tokens width"]
# Linear functions of a token's state, one to a row. Row `c` of the identity reads channel `c`.
Forms = Float[np.ndarray, "forms width"]
_MAX_CHUNK_ELEMENTS = 2**22


class Stream:
    """Names for groups of channels. Indexing gives the forms that read them."""

    def __init__(self, **sizes: int) -> None:
        ends = np.cumsum(list(sizes.values()))
        self.width = int(ends[-1])
        self.slices = {n: slice(end - sizes[n], end) for n, end in zip(sizes, ends, strict=True)}

    def __getitem__(self, name: str) -> Forms:
        channels = self.slices[name]
        return np.eye(channels.stop - channels.start, self.width, channels.start)

    def states(self, tokens: int, **values: np.ndarray | float) -> States:
        """States with these values in the named channels, and zero in the others."""
        x = np.zeros((tokens, self.width))
        for name, value in values.items():
            x[:, self.slices[name]] = np.reshape(value, (tokens if np.ndim(value) else 1, -1))
        return x

    def read(self, x: States, name: str) -> Float[np.ndarray, "tokens channels"]:
        return x[:, self.slices[name]]


@dataclass(frozen=True)
class Head:
    query: Forms
    key: Forms
    value: Forms
    out: Forms  # Where each value is added.
    causal: bool = False
    score: Callable[[np.ndarray], np.ndarray] = np.positive  # Applied to query · key.
    normaliser: Callable[[np.ndarray], np.ndarray] = hardmax

    def __call__(self, x: States) -> States:
        queries, keys, values = (x @ forms.T for forms in (self.query, self.key, self.value))
        attended = []
        for rows in _chunks(len(x), len(x)):
            seen = np.arange(rows[-1] + 1 if self.causal else len(x))
            scores = self.score(queries[rows] @ keys[: len(seen)].T)
            if self.causal:
                scores[seen > rows[:, None]] = -np.inf
            attended.append(self.normaliser(scores) @ values[: len(seen)])
        return np.concatenate(attended) @ self.out


class Units(NamedTuple):
    """Hidden units: each adds `ReLU(up · x)` times its row of `down`. A channel of 1s is a bias."""

    up: Forms
    down: Forms

    def __call__(self, x: States) -> States:
        chunks = (x[rows] @ self.up.T for rows in _chunks(len(x), len(self.up)))
        return np.concatenate([np.maximum(hidden, 0) @ self.down for hidden in chunks])


class Layer(NamedTuple):
    """Attention, then one hidden layer, each added to the stream. Either may be empty."""

    heads: Sequence[Head] = ()
    units: Sequence[Units] = ()

    def __call__(self, x: States) -> States:
        x = x + sum(head(x) for head in self.heads)
        return x + sum(units(x) for units in self.units)


class LoopedTransformer(NamedTuple):
    """An `(s, r, t)` model: `s` layers, a loop over `r` layers, and `t` more."""

    prelude: Sequence[Layer]
    looped: Sequence[Layer]
    coda: Sequence[Layer]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self))

    def __call__(self, x: States, rounds: int) -> States:
        for layer in [*self.prelude, *(list(self.looped) * rounds), *self.coda]:
            x = layer(x)
        return x


def rounds_for(size: int) -> int:
    """`⌈log₂ size⌉`."""
    return max(size - 1, 0).bit_length()


def clear(channels: Forms) -> Units:
    """Sets channels to zero. Their values must not be negative."""
    return Units(channels, -channels)


def is_zero(forms: Forms, one: Forms, out: Forms) -> Units:
    """Adds a row of `out` where its form, a whole number, is 0."""
    return Units(np.vstack([forms + one, forms, forms - one]), np.vstack([out, -2 * out, out]))


def _chunks(rows: int, row_size: int) -> Iterator[Int[np.ndarray, " rows"]]:
    size = max(1, _MAX_CHUNK_ELEMENTS // max(row_size, 1))
    return (np.arange(start, min(start + size, rows)) for start in range(0, rows, size))
