"""Between a task's text and the model's token ids."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from sut.model import VocabSpec


class SpacedPrompt(list[int]):
    """The ids of a prompt without its last space, which its answer's first token must supply.

    Most tokens bring their own space, so a model has hardly seen what follows a lone one. This is
    known as token healing.
    """


class Codec:
    """The side of a task that prediction and tracing use."""

    symbols: VocabSpec
    block_size: int | None = None  # For running text: the tokens seen at once.
    gives_probabilities: bool = False  # Whether a prediction lists every class's probability.
    streams: bool = False  # Whether further tokens only add to the end of an answer's text.

    def encode(self, line: str) -> list[int]:
        """The ids of one input. Raises `UserError` if it is malformed or too long."""
        raise NotImplementedError

    def encode_input(self, line: str) -> list[int]:
        """`encode`, for an input that is to be answered."""
        return self.encode(line)

    def encode_target(self, line: str) -> list[int]:
        """The ids of one answer."""
        raise NotImplementedError

    def spell(self, ids: Sequence[int]) -> list[str]:
        """The token that each id stands for."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """An answer as one line of text."""
        return " ".join(self.spell(ids))

    def decode_after(self, source: Sequence[int], answer: Sequence[int]) -> str:
        """`decode`, for a task in which an answer's text depends on what it continues."""
        return self.decode(answer)

    def token_bytes(self) -> list[bytes]:
        """The UTF-8 that each id adds to an answer, in which stop strings are looked for."""
        return [f" {token}".encode() for token in self.spell(range(self.symbols.size))]

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        """Which ids an answer may hold."""
        return np.arange(self.symbols.size) < (self.symbols.classes or self.symbols.size)
