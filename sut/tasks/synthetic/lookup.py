"""Compositional table lookup (Liška, Kruszewski and Baroni, 2018): apply functions in a row."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_lowercase

import numpy as np

from sut.config import Config
from sut.config.part_settings import LookupSettings
from sut.errors import UserError, quote
from sut.tasks.description import Description
from sut.tasks.synthetic.task import GENERATOR_KEYS, Ids, SyntheticTask, look_up, words

_TABLES = 3  # The stream of random numbers after those of the splits.


class LookupTask(SyntheticTask):
    """`c b a 5` asks for `c(b(a(5)))`. Each function is a random permutation of the symbols."""

    layouts = ("classifier",)
    data_keys = ("length", "test_length", "symbols", *GENERATOR_KEYS)
    settled_keys = ("seed",)  # It draws the functions.
    free_settings = ("valid_length",)

    Settings = LookupSettings

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        most, length = config.data.settings_of(cls).valid_length, config.data.length
        if most is not None and most <= length:
            raise ValueError(
                f"data.lookup.valid_length={most} is not past data.length={length}. Raise it, or "
                "set it to null to validate at the lengths of training"
            )

    def __init__(self, config: Config, stored: Path | None = None) -> None:
        data, settings = config.data, config.data.settings_of(type(self))
        self.functions = list(ascii_lowercase[: settings.functions])
        rng = np.random.default_rng([data.seed, _TABLES])
        self.tables = np.stack([rng.permutation(data.symbols) for _ in self.functions])
        self._start = data.symbols + len(self.functions)
        answers = [str(number) for number in range(data.symbols)]
        super().__init__(data, answers, [*self.functions, "<start>"], least=1)
        if settings.valid_length:
            self.valid_sizes = self.sizes_between(data.length + 1, settings.valid_length)

    def sizes_between(self, least: int, most: int) -> list[int]:
        return list(range(least, most + 1))

    def draw(self, size: int, count: int, rng: np.random.Generator) -> tuple[Ids, Ids]:
        functions = rng.integers(len(self.functions), size=(count, size))
        symbol = answer = rng.integers(len(self.answers), size=(count, 1))
        for function in functions.T[::-1]:
            answer = self.tables[function[:, None], answer]
        start = np.full((count, 1), self._start)
        source = np.hstack([start, len(self.answers) + functions, symbol])
        return source.astype(np.int32), answer.astype(np.int32)

    def tokens_at(self, size: int) -> int:
        return size + 2

    def parse(self, line: str) -> list[int]:
        found = words(line)
        if len(found) < 2:
            raise UserError(f"{quote(line)} is too short. Write functions and then a symbol: b a 0")
        functions = [len(self.answers) + n for n in look_up(found[:-1], self.functions)]
        return [self._start, *functions, *look_up(found[-1:], self.answers)]

    def write(self, source: Sequence[int]) -> str:
        return self.decode(source[1:])

    def describe(self) -> Description:
        least, most = self.valid_sizes[0], self.valid_sizes[-1]
        return replace(
            super().describe(),
            title="Table lookup",
            summary="Apply the functions to the symbol, from right to left. Each is a fixed "
            "permutation of the symbols, and the size is the number of functions.",
            splits={"valid": f"size {least} to {most}"},
            token_types={"start": "<start>", "function": "[a-z]", "symbol": ".*"},
            error="a wrong symbol",
        )
