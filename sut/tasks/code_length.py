"""Scores of a language model that count the whole text, and not only what its tokens say."""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache

from sut.data.vocabulary import Vocabulary


class CodeLength:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # A bootstrap asks for the same lines a thousand times.
        self._lost_bits = lru_cache(maxsize=2**20)(vocabulary.lost_bits)

    def bits(self, log_probability: float, lines: Sequence[str]) -> float:
        """`log_probability` is that of their tokens."""
        return float(-log_probability / math.log(2) + sum(map(self._lost_bits, lines)))


def perplexity(bits: float, tokens: int) -> float | None:
    """None if it is too large for a float."""
    return None if bits / tokens >= sys.float_info.max_exp else 2 ** float(bits / tokens)
