"""Where pairs come from: the published files or the generator, both by operator count."""

from functools import cached_property, lru_cache
from pathlib import Path

from sut.config import DataConfig
from sut.errors import LineError, UserError, quote
from sut.system.text import read_text
from sut.tasks.logic.formulas import LABELS, Pair, parse, split_fields
from sut.tasks.logic.generator import generate_pairs
from sut.tasks.logic.notations import check_pair

MAX_OPERATORS = 12  # The last file also holds the pairs with more.
MAX_TRAINING_OPERATORS = 6
TEST_PERCENT = 15


class PublishedFiles:
    def __init__(self, folder: Path, config: DataConfig) -> None:
        self.folder, self.config = folder, config
        self._parse = lru_cache(maxsize=2**16)(parse)  # Short formulas recur very often.

    def pairs(self, part: str, operators: int) -> list[Pair]:
        """The pairs of the file `train3`, say, or `test12`."""
        path = self.folder / f"{part}{operators}"
        if not path.is_file():
            missing = path if self.folder.is_dir() else self.folder
            raise UserError(
                f"cannot find {quote(str(missing))}. Set data.path to the folder that holds "
                "train0 to train6 and test0 to test12, or leave it unset for generated data."
            )
        pairs = []
        for number, line in enumerate(read_text(path).split("\n"), start=1):
            try:
                if fields := split_fields(line):
                    pairs.append(self._read_pair(fields, line))
            except UserError as error:
                raise LineError(str(path), number, error) from error
        return pairs

    def _read_pair(self, fields: list[str], line: str) -> Pair:
        if len(fields) != 3 or fields[0].lower() not in LABELS:
            raise UserError(
                f"{quote(line)} is not a label ({' '.join(LABELS)}) and two formulas with tabs "
                "between them. Correct the line, or remove it if it is a title or a header."
            )
        left, right = self._parse(fields[1]), self._parse(fields[2])
        check_pair(left, right, self.config)
        return Pair(fields[0].lower(), left, right)


class GeneratedFiles:
    def __init__(self, config: DataConfig) -> None:
        self.config = config

    def pairs(self, part: str, operators: int) -> list[Pair]:
        pairs = self._by_operators[operators]
        tests = len(pairs) * TEST_PERCENT // 100
        return pairs[tests:] if part == "train" else pairs[:tests][: self.config.generated_tests]

    @cached_property
    def _by_operators(self) -> list[list[Pair]]:
        groups: list[list[Pair]] = [[] for _ in range(MAX_OPERATORS + 1)]
        for pair in generate_pairs(self.config.generated_pairs, self.config.seed):
            check_pair(pair.left, pair.right, self.config)
            groups[min(pair.operators, MAX_OPERATORS)].append(pair)
        return groups
