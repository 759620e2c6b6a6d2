"""An n-gram language model as one table, estimated from strings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sut.errors import UserError, quote

MAX_ORDER = 8
MAX_WEIGHTS = 2**27  # One GiB in float64, and about twice that while they are made.
UNKNOWN = "<unk>"


class NGramModel(NamedTuple):
    """The id after the last symbol is the start symbol in a history, and the end as an outcome."""

    symbols: list[str]
    table: Float[np.ndarray, "*history outcomes"]  # Oldest symbol first.

    @property
    def order(self) -> int:
        return self.table.ndim

    def encode(self, string: Sequence[str]) -> list[int]:
        ids = {symbol: number for number, symbol in enumerate(self.symbols)}
        for symbol in string:
            if symbol not in ids and UNKNOWN not in ids:
                raise UserError(f"the model has no symbol {quote(symbol)}. Leave out the line.")
        return [ids[symbol if symbol in ids else UNKNOWN] for symbol in string]

    def padded(self, string: Sequence[int]) -> Int[np.ndarray, " tokens"]:
        return np.array([*[len(self.symbols)] * (self.order - 1), *string])

    def __call__(self, string: Sequence[int]) -> Float[np.ndarray, "prefixes outcomes"]:
        """The distribution of the next symbol after each prefix, the empty one included."""
        histories = np.lib.stride_tricks.sliding_window_view(self.padded(string), self.order - 1)
        return self.table[tuple(histories.T)]

    def sample(self, max_length: int, rng: np.random.Generator) -> list[int]:
        string: list[int] = []
        while len(string) < max_length:
            outcomes = self.table[tuple(self.padded(string)[1 - self.order :])]
            if (symbol := int(rng.choice(len(outcomes), p=outcomes))) == len(self.symbols):
                break
            string.append(symbol)
        return string


def check_size(symbols: int, order: int) -> None:
    """Refuse a model that is too large. Its Transformer has a hidden unit for each history."""
    if not 2 <= order <= MAX_ORDER:
        raise UserError(f"n is {order}. Give a model with n from 2 to {MAX_ORDER}.")
    size = symbols + 1
    # Units for the histories and for digits, then the rows that read slots and carry values.
    rows = 2 * size ** (order - 1) + size * (2 ** (order + 1) + 3 * order)
    if (weights := rows * (size * (order + 2) + 2 * order)) > MAX_WEIGHTS:
        raise UserError(
            f"with {symbols:,} symbols and n = {order}, the table of histories needs {weights:,} "
            f"weights, and the limit is {MAX_WEIGHTS:,}. Lower n, or use fewer symbols."
        )


def estimate(strings: Sequence[Sequence[str]], order: int) -> NGramModel:
    """Estimate by relative frequency. An unseen history backs off to its longest seen suffix."""
    symbols = sorted({symbol for string in strings for symbol in string})
    check_size(len(symbols), order)
    ids, edge = {symbol: number for number, symbol in enumerate(symbols)}, len(symbols)
    # The end of a string and the start symbols of the next share one id.
    text = [n for x in strings for n in (*[edge] * (order - 1), *map(ids.__getitem__, x), edge)]
    is_outcome = np.concatenate([np.arange(len(x) + order) >= order - 1 for x in strings])
    grams = np.lib.stride_tricks.sliding_window_view(np.array(text, np.int32), order)
    counts = np.zeros((edge + 1,) * order)
    np.add.at(counts, tuple(grams[is_outcome[order - 1 :]].T), 1)
    table = np.zeros(edge + 1)
    for dropped in reversed(range(order)):
        shorter = counts.sum(tuple(range(dropped)))
        totals = shorter.sum(-1, keepdims=True)
        table = np.where(totals > 0, shorter / np.maximum(totals, 1), table)
    return NGramModel(symbols, table)
