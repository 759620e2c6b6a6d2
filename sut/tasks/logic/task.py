"""The logic task: splits, token ids, augmentation and accuracy."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from sut.config import Config, DataConfig
from sut.data.batching import Batch
from sut.data.examples import Examples, Sequences
from sut.data.holdout import every_nth_example
from sut.data.provenance import Keys, Mask, hashed
from sut.errors import UserError, quote
from sut.model import PADDING, VocabSpec
from sut.model.extra_loss import ExtraLoss
from sut.system.remote import local_copy
from sut.tasks import published
from sut.tasks.augmentation import rename
from sut.tasks.description import Description, Published
from sut.tasks.interface import HeldOut, Task
from sut.tasks.logic.description import describe, describe_operators
from sut.tasks.logic.formulas import (
    IDS,
    LABELS,
    NEGATED,
    TOKENS,
    Pair,
    parse,
    split_fields,
)
from sut.tasks.logic.hints import HINT_BITS, HintLoss
from sut.tasks.logic.notations import check_pair, free_names, write_pair
from sut.tasks.logic.sources import (
    MAX_OPERATORS,
    MAX_TRAINING_OPERATORS,
    GeneratedFiles,
    PublishedFiles,
)

VALIDATE_ONE_IN = 10
PATTERNS = {
    None: (),
    "A": ("( and ( not a ) )",),
    "B": ("( and ( not ",),
    "C": ("( and ( not ", "( or ( not "),
}


class LogicTask(Task):
    ranked_by = "accuracy"
    layouts = ("encoder-decoder", "classifier", "decoder")
    data_keys = (
        "path",
        "split",
        "notation",
        "generated_pairs",
        "seed",
        "generated_tests",
        "augment",
    )
    split_names = ("A", "B", "C")
    has_separator = has_hints = True

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        readable = config.data.notation == "prefix" and "encoder" in config.model.stacks
        if config.loss.hint_weight and not (readable and config.model.width > HINT_BITS):
            raise ValueError(
                "loss.hint_weight needs logic with data.notation=prefix, an encoder, and a "
                f"model.width above {HINT_BITS}. Set those, or set it to 0"
            )

    @classmethod
    def data_files(cls, data: DataConfig) -> Iterator[str]:
        for part in ("train", "test") if data.path else ():
            yield from (f"{data.path}/{part}{n}" for n in range(MAX_OPERATORS + 1))

    def __init__(self, config: Config, stored: Path | None = None) -> None:
        self._loss = config.loss
        self.config = data = config.data
        size = len(TOKENS) - (0 if data.notation == "compact" else len(NEGATED))
        self.symbols = VocabSpec(size, IDS["<start>"], IDS["<sep>"], classes=len(LABELS))
        # Split A holds out a pattern with `a` in it, which renaming `a` would let in.
        self._pinned = ("a",) if data.split == "A" else ()
        # A classifier reads its answer at the first token, so that one carries no content.
        self.opening = [IDS["<start>"]] if config.model.layout == "classifier" else []
        counts = range(MAX_TRAINING_OPERATORS + 1 if data.split else 0, MAX_OPERATORS + 1)
        self._test_files = {f"test{n}": range(n, n + 1) for n in counts}
        if data.split:
            self._test_files["test"] = counts
        self.test_splits = {
            name: describe_operators(files) for name, files in self._test_files.items()
        }

    @cached_property
    def files(self) -> GeneratedFiles | PublishedFiles:
        if self.config.path is None:
            return GeneratedFiles(self.config)
        return PublishedFiles(local_copy(self.config.path), self.config)

    def prepare(self) -> dict[str, Any]:
        for split in self.test_splits:  # A fault must show now, and not after hours of training.
            self.pairs(split)
        return {"pairs": len(self.pairs("train"))}

    def losses(self) -> dict[str, ExtraLoss]:
        return {"hint": HintLoss(self._loss)} if self._loss.hint_weight else {}

    def held_out(self, split: str) -> HeldOut:
        pairs = self.pairs(split)
        return HeldOut(
            list(map(_as_input, pairs)), [pair.label for pair in pairs], f"split {split}"
        )

    def examples(self, split: str) -> Examples:
        pairs = self.pairs(split)
        sources = [self._ids(pair.left.text, pair.right.text) for pair in pairs]
        return Examples(Sequences.of(sources), Sequences.of([[IDS[pair.label]] for pair in pairs]))

    def pairs(self, split: str) -> list[Pair]:
        if split in ("train", "valid"):
            return list(compress(self._short_pairs, self._is_held_out == (split == "valid")))
        pairs = [pair for n in self._test_files[split] for pair in self.files.pairs("test", n)]
        return [pair for pair in pairs if self._has_pattern(pair)] if self.config.split else pairs

    @cached_property
    def example_keys(self) -> Keys:
        """Of each pair of the training files, with those that are held out."""
        return hashed(_as_input(pair).encode() for pair in self._short_pairs)

    def training_keys(self, examples: Examples | None) -> Keys:
        keys = self.example_keys[~self._is_held_out]
        if self.config.notation != "compact":
            return keys
        return np.union1d(keys, self.input_keys(map(_as_input, self.pairs("train"))))

    def input_keys(self, inputs: Iterable[str]) -> Keys:
        """Compact notation writes alike the pairs that differ only in their variables' names."""
        if self.config.notation != "compact":
            return hashed(map(str.encode, inputs))
        return hashed(bytes(self._ids(*line.split("\t"))) for line in inputs)

    def augment(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Rename the variables, and swap the two formulas half of the time."""
        if not self.config.augment:
            return batch
        names = free_names(self.config.notation, self._pinned)
        swapped = _swap_sides(batch, len(self.opening), rng)
        return rename(swapped, [(IDS[name], IDS[NEGATED[name]]) for name in names], rng)

    def encode(self, line: str) -> list[int]:
        fields = split_fields(line)
        if len(fields) != 2:
            raise UserError(f"{quote(line)} is not two formulas. Write lhs, a tab, then rhs.")
        left, right = parse(fields[0]), parse(fields[1])
        check_pair(left, right, self.config)
        return self._ids(left.text, right.text)

    def encode_target(self, line: str) -> list[int]:
        if (label := line.strip().lower()) not in LABELS:
            raise UserError(f"{quote(line)} is not a label. Write one of: {' '.join(LABELS)}")
        return [IDS[label]]

    def spell(self, ids: Sequence[int]) -> list[str]:
        return [TOKENS[number] for number in ids]

    def score(self, outputs: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
        pairs = zip(outputs, references, strict=True)
        return {"accuracy": sum(a.strip().lower() == b for a, b in pairs) / len(references)}

    def describe(self) -> Description:
        return describe(self.config, self._test_files, PATTERNS[self.config.split])

    def published(self, split: str) -> Published | None:
        return published.LOGIC.get((self.config.split, split)) if self.config.path else None

    @cached_property
    def _short_pairs(self) -> list[Pair]:
        files = (self.files.pairs("train", n) for n in range(MAX_TRAINING_OPERATORS + 1))
        return [pair for pairs in files for pair in pairs if not self._has_pattern(pair)]

    @cached_property
    def _is_held_out(self) -> Mask:
        origin = self.config.path or "the generated data"
        return every_nth_example(self.example_keys, VALIDATE_ONE_IN, self.provenance, origin)

    def _has_pattern(self, pair: Pair) -> bool:
        return any(p in pair.left.text or p in pair.right.text for p in PATTERNS[self.config.split])

    def _ids(self, left: str, right: str) -> list[int]:
        tokens = write_pair(left, right, self.config.notation, self._pinned)
        return [*self.opening, *(IDS[token] for token in tokens)]


def _as_input(pair: Pair) -> str:
    return f"{pair.left.text}\t{pair.right.text}"


def _swap_sides(batch: Batch, opening: int, rng: np.random.Generator) -> Batch:
    source, target = batch
    length = (source != PADDING).sum(1, keepdims=True)
    separator = (source == IDS["<sep>"]).argmax(1, keepdims=True)
    swap = rng.random((len(source), 1)) < 0.5
    place = np.arange(source.shape[1])[None]
    new_separator = opening + length - separator - 1
    origin = np.select(
        [
            ~swap | (place < opening) | (place >= length),
            place < new_separator,
            place == new_separator,
        ],
        [place, place - opening + separator + 1, separator],
        place - new_separator - 1 + opening,
    )
    mirrored = np.select([target == IDS["<"], target == IDS[">"]], [IDS[">"], IDS["<"]], target)
    return Batch(np.take_along_axis(source, origin, axis=1), np.where(swap, mirrored, target))
