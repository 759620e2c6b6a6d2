"""What the tasks that turn one text into another have in common."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool

from sut.config import Config
from sut.data.batching import check_batch_size
from sut.data.cache import cache_root, cached
from sut.data.corpus import (
    Composed,
    Corpus,
    Place,
    Share,
    Written,
    find_files,
    holds_pairs,
    store_pairs,
    stored_pairs,
)
from sut.data.dropped_pairs import refuse_unasked_loss, warn_of_loss, warn_of_unknown
from sut.data.examples import Examples, Sequences
from sut.data.holdout import held_out_examples
from sut.data.lengths import too_long_advice, warn_of_long_references
from sut.data.preparation import Preparation
from sut.data.provenance import Keys, Mask, checksum, text_keys
from sut.data.subword_vocabulary import Pieces
from sut.data.tensorflow_datasets import read_split
from sut.data.tokenizers import STORED_FILES, TOKENIZER_KEYS, Tokenizer
from sut.data.vocabulary import END, START, Vocabulary
from sut.errors import LineError, UserError, quote
from sut.model import VocabSpec
from sut.system.text import composed, encode_lines
from sut.tasks.description import Description
from sut.tasks.interface import HeldOut, Task

FILE_KEYS = ("train", "valid", "test", "valid_fraction")
TEXT_KEYS = (*TOKENIZER_KEYS, "vocabulary_pairs", "max_train_length", "cache")
PAIR_KEYS = (*TEXT_KEYS, "max_ratio", "tfds_dir", "archives")
PIECE_TYPES = {
    "start": "<s>",
    "end": "</s>",
    "byte": "<0x..>",
    "number": r"▁?\d+",
    "punctuation": r"▁?[^\w▁]+",
    "word start": "▁.*",
    "rest of word": ".*",
}


class TextTask(Task):
    PIECES: ClassVar[Pieces]
    SYMBOLIC: ClassVar[bool] = False  # Whether its words are often names in a formal language.
    layouts: ClassVar[Sequence[str]] = ("encoder-decoder", "decoder")
    stored_files: ClassVar[Sequence[str]] = STORED_FILES
    streams = True
    MAX_DROPPED: ClassVar[float] = 0.5  # The share of pairs that a default may leave out.

    def __init__(self, config: Config, stored: Path | None) -> None:
        self.config = config.data
        self._model, self._train, self._decode = config.model, config.train, config.decode
        self._tokenizer = Tokenizer(config.data, self.PIECES, bool(self.block_size), self.SYMBOLIC)
        self._given = self._tokenizer.given(stored)
        self._has_begun = stored is not None and not config.train.init_from
        # The runs of release 0.1.0 take text as it was typed, and so do users' own vocabularies.
        self._composes = self._given is None or self._given.composes

    @cached_property
    def test_splits(self) -> dict[str, str]:  # type: ignore[override]
        return {"test": ""} if self.has_test_data else {}

    @property
    def has_test_data(self) -> bool:
        return bool(self.config.test)

    @cached_property
    def symbols(self) -> VocabSpec:  # type: ignore[override]
        """`sut info` has no data, and takes the most that a vocabulary could have."""
        has_data = self._given or self.config.train or self.config.path or self.config.dataset
        is_fitted = has_data and not self._tokenizer.has_fixed_size
        size = len(self.vocabulary) if is_fitted else self.config.vocabulary_size
        start, end = (self._given.start, self._given.end) if self._given else (START, END)
        return VocabSpec(self.config.padded_vocabulary_size or size, start, end=end)

    def read(self, split: str) -> Written:
        """The pairs in the files of `train`, `valid` or `test`, as a user writes them."""
        raise NotImplementedError

    def files(self, split: str, kind: str) -> list[Path]:
        if not (paths := getattr(self.config, split)):
            other = ", or set data.valid_fraction" if split == "valid" else ""
            raise UserError(f"data.{split} is not set. Set it to the path of {kind}{other}.")
        others = filter(None, (self.config.valid, self.config.test)) if split == "train" else ()
        return find_files(split, paths, held_out=list(others))

    def corpus(self, split: str) -> Written:
        """The same, but with `data.valid_fraction` held out."""
        if split == "test" or not self.valid_fraction:
            return self.read(split)
        return Share(self.read("train"), self._is_held_out == (split == "valid"))

    @cached_property
    def example_keys(self) -> Keys:
        """Of each row of the training files, with any that are held out."""
        return self.input_keys(source for source, _ in self.read("train"))

    def training_keys(self, examples: Examples | None) -> Keys | None:
        return self.example_keys[~self._is_held_out] if self.valid_fraction else self.example_keys

    def input_keys(self, inputs: Iterable[str]) -> Keys:
        return text_keys(inputs, self.keeps_spacing)

    @property
    def keeps_spacing(self) -> bool:
        by_character = self.config.tokenizer == "char" and not self.config.vocabulary
        return by_character and self.provenance.notes.keeps_spacing

    @property
    def valid_fraction(self) -> float | None:
        return None if self.config.valid else self.config.valid_fraction

    def training_corpus(self) -> Corpus:
        """The training pairs, as the model sees them."""
        return Composed(self.corpus("train")) if self._composes else self.corpus("train")

    def normalised(self, text: str) -> str:
        return composed(text) if self._composes else text

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self._given or self._preparation.vocabulary(self._tokenizer)

    def prepare(self) -> dict[str, Any]:
        # A fault in the held-out files must show now, and not after hours of training.
        if not self.valid_fraction and not (found := self.held_out("valid")).inputs:
            raise UserError(f"the valid split has no examples. Check {found.origin}.")
        if self.valid_fraction and len(self.example_keys) and not self._is_held_out.any():
            raise UserError(
                f"the valid split has no examples, since {self.read('train').files[0]} has only "
                "one input. Add others, or set data.valid."
            )
        splits = {split: self.held_out(split) for split in self.test_splits}
        training, report = self._training
        if not self._has_begun:  # A run that has begun may go on.
            refuse_unasked_loss(self.config, report, self.MAX_DROPPED)
        self._require_room_in_a_batch(training)
        examples = {"train": training, "valid": self.examples("valid")}
        for split in self.test_splits:
            # These references are only compared with answers, so no length is too much.
            targets = self.vocabulary.encode(list(map(self.as_target, splits[split].references)))
            examples[split] = Examples(self._encoded(split, 0, self.encode), Sequences.of(targets))
        warn_of_loss(self.config, report)
        warn_of_unknown(training.source.tokens, self.vocabulary.unknown, "train")
        warn_of_unknown(examples["valid"].source.tokens, self.vocabulary.unknown, "valid")
        if "decoder" in self._model.stacks and not self.scored_by_likelihood:
            for split, pairs in examples.items():
                warn_of_long_references(self._model, self._decode, split, pairs)
        return {name: value for name, value in report.items() if name != "longest_kept"}

    def store(self, folder: Path) -> None:
        self.vocabulary.store(folder)

    def examples(self, split: str) -> Examples:
        if split == "train":
            return self._training[0]
        if split == "valid" and self.valid_fraction:
            return self._preparation.held_out(self.vocabulary, partial(self._examples, split))
        return self._examples(split)

    def held_out(self, split: str) -> HeldOut:
        corpus = self.corpus(split)
        pairs = list(corpus)
        return HeldOut([s for s, _ in pairs], [t for _, t in pairs], str(corpus.files[0]))

    def located(self, split: str, error: LineError) -> LineError:
        return self._fault(split, 0, error.line - 1, error.fault)

    def encode(self, line: str) -> list[int]:
        return self._ids(line)

    def encode_target(self, line: str) -> list[int]:
        return self._ids(self.as_target(line))

    def as_target(self, reference: str) -> str:
        """The text that the model is to write for it."""
        return reference

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        return self.vocabulary.answer_tokens(self.symbols.size)

    def spell(self, ids: Sequence[int]) -> list[str]:
        return self.vocabulary.spell(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(ids)

    def token_bytes(self) -> list[bytes]:
        return self.vocabulary.token_bytes

    def describe(self) -> Description:
        return Description(
            tokens="▁ begins a word, and </s> ends the text.", token_types=PIECE_TYPES
        )

    def _examples(self, split: str) -> Examples:
        return Examples(
            self._encoded(split, 0, self.encode), self._encoded(split, 1, self.encode_target)
        )

    def _encoded(self, split: str, side: int, encode: Callable[[str], list[int]]) -> Sequences:
        """A fault is named by the file and line that hold it."""
        texts = [pair[side] for pair in self.corpus(split)]
        try:
            return Sequences.of(encode_lines(encode, texts))
        except LineError as error:
            raise self._fault(split, side, error.line - 1, error.fault) from error

    def _place(self, split: str, side: int, number: int) -> Place:
        return next(islice(self.corpus(split).places(side), number, None))

    def _fault(self, split: str, side: int, number: int, fault: object) -> LineError:
        path, line = self._place(split, side, number)
        return LineError(str(path), line, fault)

    def _require_room_in_a_batch(self, training: Examples) -> None:
        """`check_batch_size`, with the file and line."""
        try:
            check_batch_size(training, self._train)
        except UserError as error:
            if not (longest := self._training[1].get("longest_kept")):
                raise
            raise self._fault("train", longest[0], longest[1], error) from error

    def _ids(self, line: str) -> list[int]:
        return self.within_limit(line, self.vocabulary.encode([line])[0])

    def within_limit(self, line: str, ids: list[int]) -> list[int]:
        if len(ids) > self.config.max_length:
            raise UserError(
                f"{quote(line)} is too long: it has {len(ids)} tokens, and data.max_length is "
                f"{self.config.max_length}. {too_long_advice(len(ids))}"
            )
        return ids

    def _from_tensorflow_datasets(self, name: str, split: str, fields: tuple[str, str]) -> Written:
        """Copied out as plain text, so that nothing after the data step needs that library."""
        built = Path(self.config.tfds_dir or cache_root(self.config) / "tensorflow_datasets")
        archives = Path(self.config.archives) if self.config.archives else None

        def build(folder: Path) -> None:
            rows = read_split(name, split, built, archives)
            store_pairs(folder / split, ((row[fields[0]], row[fields[1]]) for row in rows))

        inputs = {"dataset": name, "split": split, "fields": fields, "built": str(built)}
        folder = cached(self.config, "text", inputs, build, lambda f: holds_pairs(f / split))
        return stored_pairs(folder / split)

    @cached_property
    def _is_held_out(self) -> Mask:
        assert self.valid_fraction
        origin = str(self.read("train").files[0])
        return held_out_examples(self.example_keys, self.valid_fraction, self.provenance, origin)

    @property
    def _cache_inputs(self) -> dict[str, Any]:
        """What decides the training pairs besides their files, for the names of prepared data."""
        return {"held_out": checksum(self._is_held_out) if self.valid_fraction else None}

    @cached_property
    def _preparation(self) -> Preparation:
        return Preparation(self.training_corpus(), self.config, **self._cache_inputs)

    @cached_property
    def _training(self) -> tuple[Examples, dict[str, Any]]:
        return self._preparation.tokens(self.vocabulary, partial(self._place, "train"))
