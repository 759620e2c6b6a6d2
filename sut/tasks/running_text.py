"""Language modelling on running text, in blocks of a fixed number of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool

from sut.config import Config
from sut.data.dropped_pairs import warn_of_unknown
from sut.data.examples import Examples, Sequences
from sut.data.holdout import TextSplit, held_out_as_before, require_known_split
from sut.data.passages import Passages
from sut.data.pretrained_vocabulary import PretrainedVocabulary
from sut.data.provenance import HeldOutText, Keys, Provenance
from sut.data.running_text import RunningText, TextPreparation, cut_into_blocks
from sut.data.vocabulary import Vocabulary
from sut.errors import LineError, UserError, quote
from sut.tasks.description import Description
from sut.tasks.interface import HeldOut
from sut.tasks.language_model import LanguageModelTask, after_start_token, perplexity

_SPACING = "a\n\nb  c"


class RunningTextTask(LanguageModelTask):
    """Each block, like each prompt, follows a start token. Prompt and output join exactly."""

    metric = "bits_per_character"
    block_size: int

    def __init__(self, config: Config, stored: Path | None) -> None:
        self.block_size = config.data.block_size or 0
        super().__init__(config, stored)
        self._held_out: dict[str, list[str]] = {}
        given = self.vocabulary if config.data.vocabulary else None
        if given and given.decode_running(given.encode_running(_SPACING)) != _SPACING:
            raise UserError(
                f"{quote(str(config.data.vocabulary))} loses line breaks or spaces, which running "
                "text keeps. Leave out data.vocabulary, or set data.block_size=null."
            )

    @property
    def metrics(self) -> dict[str, int]:
        return {"bits_per_character": -1, "perplexity": -1}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        found = self._given or self._text_preparation.vocabulary(self._tokenizer)
        return found.for_running_text()

    def prepare(self) -> dict[str, Any]:
        for split in self.test_splits:  # A fault must show now, and not after hours of training.
            self.held_out(split)
        blocks, folder = self._blocks
        warn_of_unknown(blocks.tokens, self.vocabulary.unknown, "train")
        warn_of_unknown(self.examples("valid").target.tokens, self.vocabulary.unknown, "valid")
        counts = {"pairs": len(blocks), "tokens": len(blocks.tokens)}
        return counts | {"vocabulary": len(self.vocabulary), "folder": str(folder)}

    def examples(self, split: str) -> Examples:
        if split == "train":
            blocks = self._blocks[0]
        else:
            blocks = Sequences.of(list(map(self.encode_target, self.held_out(split).inputs)))
        return after_start_token(blocks, self.vocabulary.start)

    def held_out(self, split: str) -> HeldOut:
        text = self._text(split)
        blocks = self._held_out[split] = cut_into_blocks(text, self.vocabulary, self.block_size)
        return HeldOut(blocks, blocks, f"the blocks of {text.files[0]}")

    def located(self, split: str, error: LineError) -> LineError:
        return error  # A block has no line of its own.

    def encode(self, line: str) -> list[int]:
        ids = self.within_limit(line, self.vocabulary.encode_prompt(line))
        return ids if ids and not self.config.add_start_token else [self.vocabulary.start, *ids]

    def encode_target(self, line: str) -> list[int]:
        return self.within_limit(line, self.vocabulary.encode_continuation(line))

    def held_out_ids(self, split: str) -> Sequences:
        return self.examples(split).target

    def within_limit(self, line: str, ids: list[int]) -> list[int]:
        if len(ids) > max(self.config.max_length, 2 * self.block_size):
            raise UserError(
                f"{quote(line)} is too long: it has {len(ids)} tokens, and data.max_length is "
                f"{self.config.max_length}. Shorten it or raise that limit."
            )
        return ids

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        allowed = super().answer_tokens()
        allowed[self.vocabulary.end] = isinstance(self.vocabulary, PretrainedVocabulary)
        return allowed

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode_running(ids)

    def decode_after(self, source: Sequence[int], answer: Sequence[int]) -> str:
        """Some vocabularies would drop a space that opens a text."""
        return self.decode([*source, *answer])[len(self.decode(source)) :]

    def score_likelihood(
        self, log_probability: float, tokens: int, lines: Sequence[str]
    ) -> dict[str, Any]:
        bits = self.code_length(log_probability, lines)
        return {
            "bits_per_character": bits / sum(map(len, lines)),
            "perplexity": perplexity(bits, tokens),
        }

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="Language modelling",
            summary=f"Predict each token of a text from up to {self.block_size} before it. Bits "
            "per character is the size that the model could compress the text to.",
            tokens="▁ is a space, and <s> opens each block.",
        )

    def read(self, split: str) -> RunningText:  # type: ignore[override]
        return RunningText(self.files(split, "a text file"), self.text_field)

    @cached_property
    def example_keys(self) -> Keys:
        return self._passages.keys

    def training_keys(self, examples: Examples | None) -> Keys:
        return self._split.training_keys() if self.valid_fraction else self.example_keys

    def provenance_after(self, examples: Examples | None) -> Provenance:
        held_out = None
        if fraction := self.valid_fraction:
            spans, checksum = list(self._valid.spans), self._valid.checksum()
            held_out = HeldOutText(fraction=fraction, spans=spans, sha256=checksum)
        return super().provenance_after(examples).noting(held_out_text=held_out)

    def seen_in_training(self, inputs: Sequence[str]) -> int | None:
        """Of blocks that `held_out` gave. One counts if training had most of its text."""
        if not (self.provenance.notes.has_all_keys and len(self.provenance.keys)):
            return None
        seen = {x for blocks in self._held_out.values() for x in self._seen_blocks(blocks)}
        return sum(block in seen for block in inputs)

    def _seen_blocks(self, blocks: Sequence[str]) -> Iterator[str]:
        passages = Passages.of(["".join(blocks)])
        is_known = self.provenance.has(passages.keys)
        is_seen = np.repeat(passages.seen(is_known, np.ones_like(is_known)), passages.lengths)
        for block, end in zip(blocks, accumulate(map(len, blocks)), strict=True):
            if is_seen[end - len(block) : end].mean() > 0.5:
                yield block

    def _text(self, split: str) -> RunningText:
        if split == "test" or not self.valid_fraction:
            return self.read(split)
        return self._split.training() if split == "train" else self._valid

    @cached_property
    def _valid(self) -> RunningText:
        text, before = self.read("train"), self.provenance.notes.held_out_text
        require_known_split(self.provenance, str(text.files[0]))
        if not before or before.is_inherited:
            return self._split.held_out(self.provenance)
        if before.fraction != self.valid_fraction:
            raise UserError(
                f"this model held out data.valid_fraction={before.fraction:g} of its text, and "
                "trained on the rest. Set that, or score other text with data.valid=FILE."
            )
        return held_out_as_before(text, before)

    @cached_property
    def _split(self) -> TextSplit:
        assert self.valid_fraction
        drops_copies = not self.provenance.notes.takes_raw_text
        return TextSplit(self.read("train"), self._passages, self.valid_fraction, drops_copies)

    @cached_property
    def _passages(self) -> Passages:
        return TextPreparation(self.read("train"), self.config).passages()

    @cached_property
    def _text_preparation(self) -> TextPreparation:
        return TextPreparation(self._text("train"), self.config)

    @cached_property
    def _blocks(self) -> tuple[Sequences, Path]:
        as_trained = self._given if self.provenance.notes.takes_raw_text else None
        tokens, folder = self._text_preparation.tokens(as_trained or self.vocabulary)
        starts = np.arange(0, len(tokens), self.block_size)
        return Sequences(tokens, starts, np.minimum(self.block_size, len(tokens) - starts)), folder
