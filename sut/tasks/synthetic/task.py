"""What the synthetic tasks share: examples drawn at doubling sizes, and tokens that are words."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from sut.config import DataConfig
from sut.config.limits import MAX_LENGTH
from sut.data.examples import Examples, Sequences
from sut.errors import UserError, quote
from sut.model import VocabSpec
from sut.system.text import composed
from sut.tasks.description import Description, Difficulty
from sut.tasks.interface import HeldOut, Task

Ids = Int[np.ndarray, "examples length"]
HELD_OUT_EXAMPLES = 1000
MAX_TOKENS = 200_000_000
GENERATOR_KEYS = ("generated_pairs", "seed", "generated_tests")
_TRAIN, _VALID, _TEST = range(3)


def doubling(least: int, most: int) -> list[int]:
    return [least << n for n in range(most.bit_length()) if least << n < most] + [most]


class SyntheticTask(Task, ABC):
    """Training has as many examples of each size, so `train.curriculum` doubles the size."""

    def __init__(
        self, config: DataConfig, answers: Sequence[str], others: Sequence[str], least: int
    ) -> None:
        """`answers` and `others` are the tokens. `least` is the smallest size."""
        self.config, self.answers, self.tokens = config, answers, [*answers, *others]
        self.symbols = VocabSpec(len(self.tokens), classes=len(answers))
        self.sizes = self.valid_sizes = self.sizes_between(least, config.length)
        longest = config.test_length or config.length
        tested = sorted({*self.sizes, *self.sizes_between(least, longest)})
        self.test_splits = {f"test{size}": f"size {size}" for size in tested}
        if (tokens := self.tokens_at(tested[-1])) > config.max_length:
            advice = "Lower" if tokens > MAX_LENGTH else "Raise that, or lower"
            raise UserError(
                f"an example of size {tested[-1]} has {tokens} tokens, and data.max_length is "
                f"{config.max_length}. {advice} data.length or data.test_length."
            )
        mean = np.mean(list(map(self.tokens_at, self.sizes)))
        for key, each in (("generated_pairs", mean), ("generated_tests", tokens)):
            if (getattr(config, key) or 0) * each > MAX_TOKENS:
                raise UserError(
                    f"data.{key}={getattr(config, key)} would make over {MAX_TOKENS:,} tokens at "
                    "these lengths. Lower it."
                )

    def sizes_between(self, least: int, most: int) -> list[int]:
        return doubling(least, most)

    @abstractmethod
    def draw(self, size: int, count: int, rng: np.random.Generator) -> tuple[Ids, Ids]:
        """Sources and their targets."""

    @abstractmethod
    def tokens_at(self, size: int) -> int: ...

    @abstractmethod
    def parse(self, line: str) -> list[int]: ...

    def prepare(self) -> dict[str, Any]:
        return {"pairs": self.config.generated_pairs // len(self.sizes) * len(self.sizes)}

    def examples(self, split: str) -> Examples:
        sides = zip(*self._drawn(split), strict=True)
        return Examples(*map(Sequences.of_arrays, sides))

    def held_out(self, split: str) -> HeldOut:
        drawn = self._drawn(split)
        inputs = [self.write(row) for sources, _ in drawn for row in sources.tolist()]
        references = [self.decode(row) for _, targets in drawn for row in targets.tolist()]
        return HeldOut(inputs, references, f"split {split}")

    def encode(self, line: str) -> list[int]:
        ids = self.parse(line)
        if not 0 < len(ids) <= self.config.max_length:
            raise UserError(
                f"{quote(line)} has {len(ids)} tokens. Give from 1 to data.max_length, which is "
                f"{self.config.max_length}."
            )
        return ids

    def encode_target(self, line: str) -> list[int]:
        return look_up(words(line), self.answers)

    def write(self, source: Sequence[int]) -> str:
        """What `parse` reads."""
        return self.decode(source)

    def spell(self, ids: Sequence[int]) -> list[str]:
        return [self.tokens[number] for number in ids]

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        return {"accuracy": float(np.concatenate(matches(outputs, references)).mean())}

    def describe(self) -> Description:
        tested = {name: int(name.removeprefix("test")) for name in self.test_splits}
        by_length = {self.tokens_at(size): size for size in (*tested.values(), *self.valid_sizes)}
        most = self.sizes[-1]
        return Description(
            splits={"valid": f"size {'up to ' * (len(self.sizes) > 1)}{most}, as in training"},
            difficulty=Difficulty("size", lambda x: by_length[len(self.parse(x))], most, tested),
        )

    def _drawn(self, split: str) -> list[tuple[Ids, Ids]]:
        stream, sizes, total = _TRAIN, self.sizes, self.config.generated_pairs
        if split == "valid":
            stream, sizes, total = _VALID, self.valid_sizes, HELD_OUT_EXAMPLES
        elif split != "train":
            stream, sizes = _TEST, [int(split.removeprefix("test"))]
            total = self.config.generated_tests or HELD_OUT_EXAMPLES
        return [
            self.draw(n, total // len(sizes), np.random.default_rng([self.config.seed, stream, n]))
            for n in sizes
        ]


def words(line: str) -> list[str]:
    """As an editor or a spreadsheet would save them."""
    return line.translate(str.maketrans(',;"', "   ")).split()


def look_up(found: Sequence[str], known: Sequence[str]) -> list[int]:
    """In any letter case or form of accent, unless that alone tells two names apart."""
    forms = (str, composed, lambda name: composed(name).lower())
    ids = {form(name): n for form in reversed(forms) for n, name in enumerate(known)}
    numbers = []
    for word in found:
        if (key := next((form(word) for form in forms if form(word) in ids), None)) is None:
            raise UserError(
                f"{quote(word)} is not known here. Write, with spaces between them, any of: "
                f"{quote(' '.join(known))}"
            )
        numbers.append(ids[key])
    return numbers


def matches(outputs: Sequence[str], references: Sequence[str]) -> list[Bool[np.ndarray, " tags"]]:
    """Whether each tag of each reference was given."""
    sides = (map(words, map(composed, lines)) for lines in (outputs, references))
    pairs = zip(*sides, strict=True)
    return [np.array([a[n : n + 1] == [tag] for n, tag in enumerate(b)], bool) for a, b in pairs]
