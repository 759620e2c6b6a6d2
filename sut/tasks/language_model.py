"""What language models of lines and of running text share."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

from sut.errors import UserError
from sut.tasks.scoring import Scores
from sut.tasks.text_task import TextTask


class LanguageModelTask(TextTask):
    PIECES = "bpe"
    scored_by_likelihood = True
    points_per_unit = -1

    @property
    def text_field(self) -> str | None:
        return None if self.provenance.notes.takes_raw_text else self.config.text_field

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> Scores:
        raise UserError(
            f"{self.metric.replace('_', ' ')} needs the model, and not its outputs. "
            "Leave out --hypotheses."
        )

    def code_length(self, log_probability: float, lines: Sequence[str]) -> float:
        """The bits for the whole text: its tokens, and whatever they lose, as `<unk>` does."""
        return float(-log_probability / math.log(2) + sum(map(self._lost_bits, lines)))

    @cached_property
    def _lost_bits(self) -> Callable[[str], int]:
        """A bootstrap asks for the same lines a thousand times."""
        return lru_cache(maxsize=2**20)(self.vocabulary.lost_bits)


def perplexity(bits: float, tokens: int) -> float | None:
    """None if it is too large for a float."""
    return None if bits / tokens >= sys.float_info.max_exp else 2 ** float(bits / tokens)
