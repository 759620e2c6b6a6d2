"""The copy task: `0 s 0 s`, with the second `s` hidden and then predicted all at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sut.config import DataConfig
from sut.tasks.synthetic.task import Rows, SyntheticTask, look_up, matches, words

HIDDEN = "?"


class CopyTask(SyntheticTask):
    def __init__(self, config: DataConfig) -> None:
        answers = [str(number) for number in range(config.symbols + 1)]
        super().__init__(config, answers, [HIDDEN], least=config.length)

    def draw(self, size: int, count: int, rng: np.random.Generator) -> tuple[Rows, Rows]:
        half = np.pad(rng.integers(1, len(self.answers), (count, size), np.int32), ((0, 0), (1, 0)))
        hidden = np.where(half == 0, half, self.tokens.index(HIDDEN))
        return np.hstack([half, hidden]), np.hstack([half, half])

    def tokens_at(self, size: int) -> int:
        return 2 * (size + 1)

    def parse(self, line: str) -> list[int]:
        return look_up(words(line), self.tokens)

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        """Only the hidden symbols count."""
        hidden = [right[len(right) // 2 + 1 :] for right in matches(outputs, references)]
        return {"accuracy": float(np.concatenate(hidden).mean())}
