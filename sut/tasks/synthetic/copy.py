"""The copy task: `0 s 0 s`, with the second `s` hidden and then predicted all at once."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sut.config import Config
from sut.tasks.description import Description
from sut.tasks.synthetic.task import GENERATOR_KEYS, Ids, SyntheticTask, look_up, matches, words

HIDDEN = "?"


class CopyTask(SyntheticTask):
    layouts = ("tagger",)
    data_keys = ("length", "symbols", *GENERATOR_KEYS)

    def __init__(self, config: Config, stored: Path | None = None) -> None:
        answers = [str(number) for number in range(config.data.symbols + 1)]
        super().__init__(config.data, answers, [HIDDEN], least=config.data.length)

    def draw(self, size: int, count: int, rng: np.random.Generator) -> tuple[Ids, Ids]:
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

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="Copying",
            summary="The input is a string of symbols twice over, each time after a 0, with the "
            "second copy hidden by question marks. Fill it in. Accuracy counts the hidden symbols, "
            "and the size is their number.",
            token_types={"separator": "0", "hidden": r"\?", "symbol": ".*"},
            error="any symbol wrong",
        )
