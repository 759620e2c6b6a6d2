"""Tagging each prefix of a word with the state that it leads to: in a group, with its product."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sut.config import Config, DataConfig
from sut.errors import UserError
from sut.system.remote import local_copy
from sut.tasks.description import Description
from sut.tasks.synthetic.automaton import Automaton, a5, read_automaton
from sut.tasks.synthetic.task import GENERATOR_KEYS, Ids, SyntheticTask, look_up, matches, words

FILE_NAME = "task.automaton"
GOOD_ACCURACY = 0.95


class StateTrackingTask(SyntheticTask):
    """A start token comes first, or a causal model could not tell `a` from `a a`."""

    layouts = ("tagger",)
    data_keys = ("path", "length", "test_length", *GENERATOR_KEYS)
    settled_keys = ("path",)
    stored_files = (FILE_NAME,)

    def __init__(self, config: Config, stored: Path | None = None) -> None:
        self.automaton = read_automaton(stored / FILE_NAME) if stored else _named_by(config.data)
        states, self._start = self.automaton.states, len(self.automaton.states)
        super().__init__(config.data, states, ["<start>", *self.automaton.alphabet], least=2)

    def prepare(self) -> dict[str, Any]:
        if _named_by(self.config).as_text() != self.automaton.as_text():
            raise UserError("this run learned another automaton. Choose another --out.")
        return super().prepare()

    def store(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(self.automaton.as_text(), encoding="utf-8")

    def draw(self, size: int, count: int, rng: np.random.Generator) -> tuple[Ids, Ids]:
        symbols = rng.integers(len(self.automaton.alphabet), size=(count, size), dtype=np.int32)
        first = ((0, 0), (1, 0))
        return self._start + np.pad(symbols + 1, first), np.pad(self.automaton.run(symbols), first)

    def tokens_at(self, size: int) -> int:
        return 1 + size

    def parse(self, line: str) -> list[int]:
        symbols = look_up(words(line), self.automaton.alphabet)
        return [self._start, *(self._start + 1 + symbol for symbol in symbols)]

    def encode_target(self, line: str) -> list[int]:
        return [0, *super().encode_target(line)]

    def decode(self, ids: Sequence[int]) -> str:
        return super().decode(ids[1:])

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        """`longest_prefix` is `n*`: up to there, every position is right 95% of the time."""
        found = matches(outputs, references)
        place, right = np.concatenate([np.arange(len(x)) for x in found]), np.concatenate(found)
        good = np.bincount(place, right) / np.bincount(place) >= GOOD_ACCURACY
        return {"accuracy": float(right.mean()), "longest_prefix": int(good.cumprod().sum())}

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="State tracking",
            summary="After each symbol of a word, give the state that a finite automaton has "
            "reached. Accuracy counts every position, and a word's size is its length.",
            token_types={"start": "<start>", "symbol": ".*"},
            error="any state wrong",
        )


def _named_by(config: DataConfig) -> Automaton:
    return read_automaton(local_copy(config.path)) if config.path else a5()
