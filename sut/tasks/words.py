"""A base for users' own tasks, whose inputs and answers are words with spaces between them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Bool
from pydantic import BaseModel

from sut.config import Config
from sut.data.examples import Examples, Sequences
from sut.data.vocabulary import read_stored
from sut.errors import UserError, quote
from sut.model import VocabSpec
from sut.system.text import encode_lines
from sut.tasks.interface import HeldOut, Task

FILE_NAME = "words.json"
END, START = "</s>", "<s>"


class _Words(BaseModel):
    """The answers have the first ids, since a classifier chooses among those."""

    format_version: Literal[1] = 1
    answers: list[str]
    others: list[str]


class WordTask(Task):
    """A subclass gives `pairs`. The vocabulary is that of training, and is stored with the run.

    A classifier's answer is one word, and a tagger's has one for each word of the input.
    """

    needs = ("pairs",)
    stored_files = (FILE_NAME,)
    test_splits = {"test": ""}  # noqa: RUF012

    def __init__(self, config: Config, stored: Path | None = None) -> None:
        self.config, self.settings = config, config.data.settings_of(type(self))
        self._stored, self._read = stored, dict[str, list[tuple[str, str]]]()
        self._layout = config.model.layout

    @property
    def ranked_by(self) -> str:  # type: ignore[override]
        return self.metric

    def pairs(self, split: str) -> Iterable[tuple[str, str]]:
        """The inputs and answers of `train`, `valid` or one of `test_splits`, always the same."""
        raise NotImplementedError

    @cached_property
    def symbols(self) -> VocabSpec:  # type: ignore[override]
        if self._layout in ("classifier", "tagger"):
            return VocabSpec(len(self._tokens), classes=len(self._words.answers))
        return VocabSpec(len(self._tokens), self._ids[START], end=self._ids[END])

    def prepare(self) -> dict[str, int]:
        for split in self.test_splits:  # A fault must show now, and not after hours of training.
            encode_lines(self.encode, self.held_out(split).inputs, f"split {split}")
        return {"pairs": len(self._pairs("train"))}

    def store(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(self._words.model_dump_json(), encoding="utf-8")

    def examples(self, split: str) -> Examples:
        inputs, answers, origin = self.held_out(split)
        sources = encode_lines(self.encode, inputs, origin)
        targets = encode_lines(self.encode_target, answers, origin)
        return Examples(Sequences.of(sources), Sequences.of(targets))

    def held_out(self, split: str) -> HeldOut:
        pairs = self._pairs(split)
        return HeldOut([x for x, _ in pairs], [y for _, y in pairs], f"split {split}")

    def encode(self, line: str) -> list[int]:
        ids = self._look_up(line)
        if self._layout == "classifier":  # It reads its answer at the first token.
            return [self._ids[START], *ids]
        return ids if self._layout == "tagger" else [*ids, self._ids[END]]

    def encode_target(self, line: str) -> list[int]:
        ids = self._look_up(line)
        if max(ids, default=0) >= len(self._words.answers):
            raise UserError(f"{quote(line)} has a word that no answer in training has. Correct it.")
        if self._layout == "classifier" and len(ids) != 1:
            raise UserError(f"{quote(line)} is not one word, as a class must be. Correct it.")
        return ids if self.symbols.end is None else [*ids, self.symbols.end]

    def answer_tokens(self) -> Bool[np.ndarray, " symbols"]:
        every = np.arange(len(self._tokens))
        return (every < len(self._words.answers)) | (every == self.symbols.end)

    def spell(self, ids: Sequence[int]) -> list[str]:
        return [self._tokens[number] for number in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.spell([number for number in ids if number != self.symbols.end]))

    def _look_up(self, line: str) -> list[int]:
        words, most = line.split(), self.config.data.max_length
        if len(words) > most:
            raise UserError(f"{quote(line)} has over {most} words. Raise data.max_length.")
        for word in words:
            if word not in self._ids:
                raise UserError(f"{quote(word)} is not among the words of training. Correct it.")
        return [self._ids[word] for word in words]

    def _pairs(self, split: str) -> list[tuple[str, str]]:
        if split not in self._read:
            self._read[split] = [(str(x), str(y)) for x, y in self.pairs(split)]
        return self._read[split]

    @cached_property
    def _words(self) -> _Words:
        if self._stored:
            return read_stored(_Words, self._stored / FILE_NAME)
        pairs = self._pairs("train")
        inputs, answers = ({w for pair in pairs for w in pair[side].split()} for side in (0, 1))
        others = inputs - answers | {START, END} - answers
        return _Words(answers=sorted(answers), others=sorted(others))

    @cached_property
    def _tokens(self) -> list[str]:
        return self._words.answers + self._words.others

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self._tokens)}
