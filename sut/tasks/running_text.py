"""Language modelling on running text, in blocks of a fixed number of tokens."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool
from pydantic import BaseModel

from sut.config import Config
from sut.data.blocks import HeldOutBlocks, after_start_token
from sut.data.cache import file_digests
from sut.data.dropped_pairs import warn_of_unknown
from sut.data.examples import Examples, Sequences
from sut.data.holdout import require_known_split
from sut.data.passages import Passages
from sut.data.pretrained_vocabulary import PretrainedVocabulary
from sut.data.provenance import HeldOutText, Keys, Provenance
from sut.data.running_text import RunningText
from sut.data.text_preparation import TextPreparation, united_keys
from sut.data.text_split import MAX_HELD_OUT, Excerpt, TextSplit, held_out_as_before
from sut.data.vocabulary import Vocabulary, read_stored
from sut.errors import LineError, UserError, quote
from sut.model import VocabSpec
from sut.system.files import is_remote
from sut.system.printable import warn
from sut.system.text import composed
from sut.tasks.codec import SpacedPrompt
from sut.tasks.description import Description
from sut.tasks.interface import HeldOut
from sut.tasks.language_model import LanguageModelTask, perplexity

READING_FILE = "reading.json"
_SPACING = "a\n\nb  c"


class _Reading(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    by_document: bool = True  # Earlier releases joined all files and records into one text.
    packed: bool = False  # Whether this run trains on documents.
    knows_end: bool = False  # Whether the weights have learnt the end token, here or before.


class RunningTextTask(LanguageModelTask):
    """Each block and each document follows a start token. Prompt and output join exactly."""

    stored_files = (*LanguageModelTask.stored_files, READING_FILE)
    block_size: int

    def __init__(self, config: Config, stored: Path | None) -> None:
        self.block_size = config.data.block_size or 0
        super().__init__(config, stored)
        self._held_out: dict[str, HeldOutBlocks] = {}
        self._is_pretrained = isinstance(self._given, PretrainedVocabulary)
        self._stored_reading = self._reading_in(stored) if stored else None
        given = self.vocabulary if config.data.vocabulary else None
        if given and given.decode_running(given.encode_running(_SPACING)) != _SPACING:
            raise UserError(
                f"{quote(str(config.data.vocabulary))} loses line breaks or spaces, which running "
                "text keeps. Leave out data.vocabulary, or set data.block_size=null."
            )

    @property
    def metric(self) -> str:  # type: ignore[override]
        by_byte = self._is_pretrained or self._reading.knows_end
        return "bits_per_byte" if by_byte else "bits_per_character"

    @property
    def metrics(self) -> dict[str, int]:
        return {"bits_per_byte": -1, "bits_per_character": -1, "perplexity": -1}

    @cached_property
    def symbols(self) -> VocabSpec:  # type: ignore[override]
        # Packing changes nothing in a text without documents, and `sut info` should fetch no data.
        paths = (self.config.train or "").split(",")
        is_earlier = self._stored_reading and not self._stored_reading.by_document
        is_far = any(map(is_remote, paths)) and not is_earlier
        return super().symbols._replace(packed=is_far or self._reading.packed)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        found = self._given or self._text_preparation.vocabulary(self._tokenizer)
        return found.for_running_text()

    def prepare(self) -> dict[str, Any]:
        # A missing file, or a fault in a held-out one, must show now and not after hours.
        self.read("train")
        for split in self._given_splits:
            deque(self.read(split), maxlen=0)
        if self.valid_fraction and self._split.is_capped:
            warn(
                f"data.valid_fraction={self.valid_fraction:g} holds out only the last "
                f"{MAX_HELD_OUT:,} characters, which is the most that it can"
            )
        blocks, folder = self._blocks[0].target, self._blocks[1]
        warn_of_unknown(blocks.tokens, self.vocabulary.unknown, "train")
        warn_of_unknown(self.held_out_ids("valid").tokens, self.vocabulary.unknown, "valid")
        if not self._has_begun:
            self.training_keys(None)  # So that training has nothing left to read.
        counts = {"pairs": len(blocks), "tokens": len(blocks.tokens)}
        return counts | {"vocabulary": len(self.vocabulary), "folder": str(folder)}

    def store(self, folder: Path) -> None:
        super().store(folder)
        (folder / READING_FILE).write_text(self._reading.model_dump_json(), encoding="utf-8")

    def examples(self, split: str) -> Examples:
        if split == "train":
            return self._blocks[0]
        return after_start_token(self.held_out_ids(split), self.vocabulary.start)

    def held_out(self, split: str) -> HeldOut:
        texts = self.held_out_blocks(split).texts
        files = self.read("train" if self._is_cut(split) else split).files
        return HeldOut(texts, texts, f"the blocks of {files[0]}")

    def held_out_ids(self, split: str) -> Sequences:
        return self.held_out_blocks(split).ids

    def held_out_blocks(self, split: str) -> HeldOutBlocks:
        if split not in self._held_out:
            blocks = HeldOutBlocks.of(self._pieces(split), self.vocabulary, self.block_size)
            is_earlier = not self._reading.by_document
            self._held_out[split] = blocks.encoded_apart(self.vocabulary) if is_earlier else blocks
        return self._held_out[split]

    def located(self, split: str, error: LineError) -> LineError:
        return error  # A block has no line of its own.

    def encode(self, line: str) -> list[int]:
        ids = self.within_limit(line, self.vocabulary.encode_prompt(line))
        return ids if ids and not self.config.add_start_token else [self.vocabulary.start, *ids]

    def encode_input(self, line: str) -> list[int]:
        if line.endswith(" ") and self._has_spaced_tokens:
            return SpacedPrompt(self.encode(line[:-1]))
        return self.encode(line)

    def encode_target(self, line: str) -> list[int]:
        return self.within_limit(line, self.vocabulary.encode_continuation(line))

    def within_limit(self, line: str, ids: list[int]) -> list[int]:
        if len(ids) > max(self.config.max_length, 2 * self.block_size):
            raise UserError(
                f"{quote(line)} is too long: it has {len(ids)} tokens, and data.max_length is "
                f"{self.config.max_length}. Shorten it or raise that limit."
            )
        return ids

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        allowed = super().answer_tokens()
        allowed[self.vocabulary.end] = self._reading.knows_end
        return allowed

    def decode(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode_running(ids)

    def decode_after(self, source: Sequence[int], answer: Sequence[int]) -> str:
        """Some vocabularies would drop a space that opens a text."""
        text = self.decode([*source, *answer])[len(self.decode(source)) :]
        if "\ufffd" in text:  # For one bad byte, some also lose the good characters before it.
            text = b"".join(self.token_bytes()[n] for n in answer).decode(errors="replace")
        has_space = isinstance(source, SpacedPrompt) and text.startswith(" ")
        return text[has_space:]

    def score_likelihood(
        self, log_probability: float, tokens: int, lines: Sequence[str]
    ) -> dict[str, Any]:
        bits = self.code_length(log_probability, lines)
        return {
            # In NFC, so that every tokenizer is held to the same count.
            "bits_per_byte": bits / sum(len(composed(line).encode()) for line in lines),
            "bits_per_character": bits / sum(map(len, lines)),
            "perplexity": perplexity(bits, tokens),
        }

    def describe(self) -> Description:
        return replace(
            super().describe(),
            title="Language modelling",
            summary=f"Predict each token of a text from up to {self.block_size} before it. "
            f"{self.metric.replace('_', ' ').capitalize()} is the size that the model could "
            "compress the text to.",
            tokens="▁ is a space, and <s> opens each block.",
        )

    def read(self, split: str) -> RunningText:  # type: ignore[override]
        files = self.files(split, "a text file")
        return RunningText(
            files, self.text_field, self._reading.by_document, not self._is_pretrained
        )

    @cached_property
    def example_keys(self) -> Keys:
        return self._whole.keys()

    def training_keys(self, examples: Examples | None) -> Keys:
        return self._split.training_keys() if self.valid_fraction else self.example_keys

    def provenance_after(self, examples: Examples | None) -> Provenance:
        held_out = None
        if fraction := self.valid_fraction:
            spans, checksum = self._valid.spans.tolist(), self._valid.checksum
            held_out = HeldOutText(fraction=fraction, spans=spans, sha256=checksum)
        keys = united_keys(self.config, self.provenance.keys, self.training_keys(examples))
        return Provenance(self.provenance.notes, keys).noting(held_out_text=held_out)

    def seen_in_training(self, inputs: Sequence[str]) -> int | None:
        """Of blocks that `held_out` gave. One counts if training had most of its text."""
        if not (self.provenance.notes.has_all_keys and len(self.provenance.keys)):
            return None
        seen = {x for blocks in self._held_out.values() for x in self._seen_blocks(blocks)}
        return sum(block in seen for block in inputs)

    def known_digests(self) -> dict[Path, str]:
        files = [
            path for split in ("train", *self._given_splits) for path in self.read(split).files
        ]
        return dict(zip(files, file_digests(self.config, files), strict=True))

    @cached_property
    def _has_spaced_tokens(self) -> bool:
        return any(x.startswith(b" ") and x.strip() for x in self.token_bytes())

    def _seen_blocks(self, blocks: HeldOutBlocks) -> Iterator[str]:
        passages = Passages.of(blocks.documents)
        is_known = self.provenance.has(passages.keys)
        is_seen = np.repeat(passages.seen(is_known), passages.lengths)
        for block, end in zip(blocks.texts, accumulate(map(len, blocks.texts)), strict=True):
            if 2 * is_seen[end - len(block) : end].sum() > len(block):
                yield block

    def _reading_in(self, folder: Path) -> _Reading:
        if (folder / READING_FILE).exists():
            return read_stored(_Reading, folder / READING_FILE)
        return _Reading(knows_end=True) if self._is_pretrained else _Reading(by_document=False)

    @cached_property
    def _reading(self) -> _Reading:
        before, packed = self._stored_reading, False
        if before and not self.is_inherited:
            return before
        with suppress(UserError):  # `sut info` needs no data.
            packed = RunningText(self.files("train", ""), self.config.text_field).has_documents
        # A fine-tune that adds tokens has a vocabulary of its own, and so no stored reading.
        is_imported = self._is_pretrained and bool(self._train.init_from or not self.config.train)
        knows_end = before.knows_end if before else is_imported
        return _Reading(packed=packed, knows_end=packed or knows_end)

    def _pieces(self, split: str) -> Iterable[str]:
        return self._valid.pieces if self._is_cut(split) else self.read(split)

    @property
    def _given_splits(self) -> list[str]:
        return [split for split in ("valid", *self.test_splits) if not self._is_cut(split)]

    def _is_cut(self, split: str) -> bool:
        """Whether it is a part of the training files."""
        return split == "valid" and bool(self.valid_fraction)

    @cached_property
    def _valid(self) -> Excerpt:
        if not self.config.train:
            raise UserError("there is no text to score. Give a file of it, as data.valid=FILE.")
        before = self.provenance.notes.held_out_text
        require_known_split(self.provenance, str(self._whole.text.files[0]))
        if not before or before.is_inherited:
            return self._split.held_out(self.provenance)
        if before.fraction != self.valid_fraction:
            raise UserError(
                f"this model held out data.valid_fraction={before.fraction:g} of its text, and "
                "trained on the rest. Set that, or score other text with data.valid=FILE."
            )
        return held_out_as_before(self._whole, before)

    @cached_property
    def _split(self) -> TextSplit:
        assert self.valid_fraction
        drops_copies = not self.provenance.notes.takes_raw_text
        return TextSplit(self._whole, self.valid_fraction, drops_copies)

    @cached_property
    def _whole(self) -> TextPreparation:
        return TextPreparation(self.read("train"), self.config)

    @cached_property
    def _text_preparation(self) -> TextPreparation:
        if not self.valid_fraction:
            return self._whole
        return TextPreparation(self._split.training(), self.config)

    @cached_property
    def _blocks(self) -> tuple[Examples, Path]:
        as_trained = self._given if self.provenance.notes.takes_raw_text else None
        return self._text_preparation.blocks(as_trained or self.vocabulary, self.block_size)
