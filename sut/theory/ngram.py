"""Transformers that equal an n-gram model (Svete and Cotterell, 2024).

Each copies the last `n − 1` symbols into slots at the current position. They differ only in how.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Float, Int
from scipy.special import softmax

from sut.errors import UserError
from sut.model.attention.normalisers import sparsemax
from sut.theory.layers import Forms, Head, Layer, States, Stream, Units
from sut.theory.ngram_model import NGramModel, check_size

LOG_OF_ZERO = -100.0
Positions = Int[np.ndarray, " tokens"]  # Counted from 1.


class NGramTransformer(ABC):
    MAX_TOKENS: ClassVar[int] = 50_000  # Start symbols count too.
    LIMIT_REASON: ClassVar[str] = "float64 cannot tell neighbouring positions apart much further"

    def __init__(self, model: NGramModel) -> None:
        check_size(len(model.symbols), model.order)
        self.model, self.slots, size = model, model.order - 1, len(model.symbols) + 1
        self.stream = Stream(
            one=1, position=2 * self.slots, symbol=size, slots=self.slots * size, mix=size, out=size
        )
        # Slot `h` is for the symbol `h` positions back.
        self.slot = self.stream["slots"].reshape(self.slots, size, -1)
        self.layers = self.copying_layers()
        self.output = self._output()

    @abstractmethod
    def copying_layers(self) -> list[Layer]: ...

    def position(self, t: Positions) -> Float[np.ndarray, "tokens channels"]:
        """Unit vectors for `t`, `t + 1` and so on, whose product is highest with themselves."""
        later = t[:, None] + np.arange(self.slots)
        return np.stack([np.sqrt(1 / later), np.sqrt(1 - 1 / later)], axis=2).reshape(len(t), -1)

    def embed(self, tokens: Int[np.ndarray, " tokens"], t: Positions) -> States:
        symbol = tokens[:, None] == np.arange(len(self.model.symbols) + 1)
        return self.stream.states(len(t), one=1, position=self.position(t), symbol=symbol)

    def attend(self, x: States) -> States:
        for layer in self.layers:
            x = layer(x)
        return x

    @classmethod
    def check_length(cls, length: int, order: int) -> None:
        if length > (limit := cls.MAX_TOKENS - order + 1):
            raise UserError(
                f"a string has {length:,} symbols, and the limit is {limit:,}: {cls.LIMIT_REASON}."
            )

    def __call__(self, string: Sequence[int]) -> Float[np.ndarray, "prefixes outcomes"]:
        """The distribution of the next symbol after each prefix, as `NGramModel` gives it."""
        self.check_length(len(string), self.model.order)
        tokens = self.model.padded(string)
        x = self.attend(self.embed(tokens, np.arange(1, len(tokens) + 1)))[self.slots - 1 :]
        return softmax(self.stream.read(self.output(x), "out"), axis=1)

    def look_back(self, back: int, value: Forms, slot: int) -> Head:
        position = self.stream["position"].reshape(self.slots, 2, -1)
        return Head(position[0], position[back], value, self.slot[slot], causal=True)

    def _output(self) -> Units:
        """`ReLU(sum − (n − 2))` is 1 for the history that the slots hold, and 0 for any other."""
        table = self.model.table.reshape(-1, self.model.table.shape[-1])
        histories = np.indices(self.model.table.shape[:-1]).reshape(self.slots, -1)
        up = np.repeat(-(self.slots - 1) * self.stream["one"], len(table), axis=0)
        for forms, symbols in zip(self.slot, histories[::-1], strict=True):
            up[np.arange(len(table)), forms.argmax(1)[symbols]] = 1
        logs = np.log(table, where=table > 0, out=np.full_like(table, LOG_OF_ZERO))
        return Units(up, self.stream.states(len(table), out=logs))


class ManyHeads(NGramTransformer):
    """Theorem 3.1: one layer, with a head for each symbol of the history."""

    def copying_layers(self) -> list[Layer]:
        return [Layer([self.look_back(h, self.stream["symbol"], h) for h in range(self.slots)])]


class ManyLayers(NGramTransformer):
    """Theorem 3.2: each layer has one head, which takes the previous token's newest slot."""

    def copying_layers(self) -> list[Layer]:
        values = [self.stream["symbol"], *self.slot[:-1]]
        return [Layer([self.look_back(min(h, 1), x, h)]) for h, x in enumerate(values)]


class OneHead(NGramTransformer):
    """Theorem 3.3: one head averages the history, each symbol scaled by `10^−t` to be a digit."""

    MAX_TOKENS = 300
    LIMIT_REASON = "10^−t leaves the range of float64 soon after"

    def position(self, t: Positions) -> Float[np.ndarray, "tokens channels"]:
        return _integer_position(t, self.slots)

    def embed(self, tokens: Int[np.ndarray, " tokens"], t: Positions) -> States:
        x = super().embed(tokens, t)
        self.stream.read(x, "symbol")[:] *= 10.0 ** -t[:, None]
        return x

    def copying_layers(self) -> list[Layer]:
        s = self.stream
        query, key = _distance(s, self.slots - 1)
        # The score is 0 for the last n − 1 tokens, which tie, and negative before them.
        window = Head(query, key, s["symbol"], s["mix"], True, lambda x: -np.maximum(x, 0))
        return [Layer([window], self._digits())]

    def attend(self, x: States) -> States:
        """As in the paper, the mix is divided by its sum, which removes the factor `10^−t`."""
        ((window,), digits) = self.layers[0]
        x = x + window(x)
        mix = self.stream.read(x, "mix")
        mix /= mix.sum(1, keepdims=True)
        return Layer(units=digits)(x)

    def _digits(self) -> list[Units]:
        """A symbol's share of the mix has only the digits 0 and 1. ReLU ramps read them off."""
        one, mix = self.stream["one"], self.stream["mix"]
        digits = np.arange(2**self.slots)[:, None] >> np.arange(self.slots) & 1
        numbers = digits @ 10 ** np.arange(self.slots)
        units = []
        for number, change in zip(numbers[1:], np.diff(digits, axis=0), strict=True):
            # From 0 at 3/4 below the number, to 1 at 1/4 below it.
            ramp = 2 * (numbers[-1] * mix - (number - 0.75) * one)
            down = np.tensordot(change, self.slot, 1)
            units += [Units(ramp, down), Units(ramp - one, -down)]
        return units


class SparseAttention(NGramTransformer):
    """Theorem 4.1: sparsemax of `−|t − h − j|` puts all the weight on `j = t − h`."""

    LIMIT_REASON = "it is exact at any length, but attention takes quadratic time"

    def position(self, t: Positions) -> Float[np.ndarray, "tokens channels"]:
        return _integer_position(t, self.slots)

    def copying_layers(self) -> list[Layer]:
        s = self.stream
        heads = [
            Head(*_distance(s, h), s["symbol"], slot, True, lambda x: -abs(x), sparsemax)
            for h, slot in enumerate(self.slot)
        ]
        return [Layer(heads)]


THEOREMS: dict[str, type[NGramTransformer]] = {
    "3.1": ManyHeads,
    "3.2": ManyLayers,
    "3.3": OneHead,
    "4.1": SparseAttention,
}


def _integer_position(t: Positions, slots: int) -> Float[np.ndarray, "tokens channels"]:
    return np.pad(t[:, None], ((0, 0), (0, 2 * slots - 1)))


def _distance(stream: Stream, back: int) -> tuple[Forms, Forms]:
    """A query and a key whose product is `t − back − j`."""
    one, position = stream["one"], stream["position"][:1]
    return np.vstack([position - back * one, -one]), np.vstack([one, position])
