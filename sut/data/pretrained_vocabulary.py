"""A Hugging Face `tokenizer.json`, with its own ids and its own normaliser."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import add
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Bool

from sut.data.compiled_tokenizer import CompiledTokenizer
from sut.data.vocabulary import VISIBLE, Ids, Vocabulary, edit_bits, spaced
from sut.errors import UserError, first_line, quote
from sut.system.text import read_text

SETTINGS_FILE = "tokenizer_config.json"
_BETWEEN_WORDS = re.compile(r"\w(?= \w)")
# How a byte-level BPE writes each byte: as itself if that is visible, or else from U+0100 on.
_UNSEEN = [*range(33), *range(127, 161), 173]
_BYTE_LEVEL = [chr(256 + _UNSEEN.index(n) if n in _UNSEEN else n) for n in range(256)]


class PretrainedVocabulary(Vocabulary):
    FILE_NAME = "tokenizer.json"
    composes = False

    def __init__(self, model: bytes, start: str | None = None, end: str | None = None) -> None:
        """`start` and `end` are the text of those tokens. The end token can serve as both."""
        self.model = model
        spec = dict(json.loads(model))
        self._tokenizer = CompiledTokenizer(spec)
        self._size = max(self._tokenizer.ids.values()) + 1
        self._names = {"bos_token": start or end, "eos_token": end}
        self.end, self.start = self._id(end, "end"), self._id(start or end, "start")
        pieces = spec["model"]
        self.unknown = pieces.get("unk_id", self._tokenizer.ids.get(pieces.get("unk_token")))
        self.as_trained = model + json.dumps(self._names).encode()

    @classmethod
    def open(cls, path: Path, settings: Path | None, start: str | None, end: str | None) -> Self:
        """A token that is not named is the one in `settings`."""
        if settings:
            start = start or _named_token(settings, "bos_token", "cls_token")
            end = end or _named_token(settings, "eos_token", "sep_token")
        try:
            return cls(read_text(path).encode(), start, end)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise UserError(
                f"{path} is no tokenizer ({first_line(error)}). Give the tokenizer.json that "
                "`tokenizers` or `transformers` saved."
            ) from error

    def store(self, folder: Path) -> None:
        super().store(folder)
        (folder / SETTINGS_FILE).write_text(json.dumps(self._names), encoding="utf-8")

    @property
    def identity(self) -> bytes:
        return self.as_trained

    def __len__(self) -> int:
        return self._size

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        found = self._tokenizer.encode(list(map(spaced, lines)))
        return [[*self._without_ends(ids).tolist(), self.end] for ids in found]

    def encode_running(self, text: str) -> list[int]:
        return self._without_ends(self._tokenizer.encode([text])[0]).tolist()

    def encode_prompt(self, text: str) -> list[int]:
        return self._tokenizer.encode([text], finds_specials=True)[0].tolist()

    def encode_continuation(self, text: str) -> list[int]:
        return self._following([text], [True], finds_specials=True)[0].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        return spaced(self.decode_running(ids))

    def decode_running(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([n for n in ids if n not in (self.start, self.end)])

    def tokenise(self, text: str, continues: bool = False) -> tuple[list[int], list[int]]:
        """Where the normaliser changes a line, its tokens share it in proportion."""
        ids, step = self._encode_pieces([text], [continues])[0].tolist(), self._tokenizer.decoder()
        if continues:
            step(self.end)  # A decoder may drop a space from its first token.
        pieces = [step(number) or "" for number in ids]
        ends = np.cumsum([len(piece) for piece in pieces], dtype=int)
        if pieces and (kept := "".join(pieces)) != text:
            in_kept, in_text = _matching_places(kept, text)
            ends = np.interp(ends, in_kept, in_text).astype(int)
            ends[-1] = len(text)
        return ids, np.diff(ends, prepend=0).tolist()

    def recut(self, pieces: Iterable[str]) -> Iterator[str]:
        """Runs of white space can be one token, so a cut between two words is safer."""
        held: list[str] = []
        for piece in pieces:
            if any(held) and (word := _BETWEEN_WORDS.search(piece, 0, 1000)):
                held, piece = [held[0] + piece[: word.end()]], piece[word.end() :]
            yield from held
            held = [piece]
        yield from held

    def lost_bits(self, text: str) -> int:
        text = _context(text) + text  # Or a space that opens it might seem to be lost.
        ids = [n for n in self.encode_running(text) if n != self.unknown]
        return edit_bits(self._tokenizer.decode(ids), text)

    def spell(self, ids: Sequence[int]) -> list[str]:
        return [self._spelling(int(number)) for number in ids]

    def answer_tokens(self, size: int) -> Bool[np.ndarray, " size"]:
        return np.isin(np.arange(size), list(self._tokenizer.ids.values()))

    def _id(self, token: str | None, role: str) -> int:
        if not token:
            raise UserError(
                f"no {SETTINGS_FILE} beside the tokenizer names its {role} token. "
                f"Set data.{role}_token to its text, such as '</s>'."
            )
        if token not in self._tokenizer.ids:
            raise UserError(
                f"the tokenizer has no token {quote(token)}. Set data.{role}_token to one it has."
            )
        return self._tokenizer.ids[token]

    def _encode_pieces(self, texts: list[str], continue_texts: list[bool]) -> Sequence[Ids]:
        found = [x.astype(self.stored_type) for x in self._following(texts, continue_texts)]
        has_ends = found and self.end in np.concatenate(found)
        return list(map(self._without_ends, found)) if has_ends else found

    def _following(
        self, texts: Sequence[str], continue_texts: Sequence[bool], finds_specials: bool = False
    ) -> list[Ids]:
        """Some tokenizers put a space before a text, so one that continues is given a context."""
        contexts = [_context(text) * x for text, x in zip(texts, continue_texts, strict=True)]
        found = self._tokenizer.encode(list(map(add, contexts, texts)), finds_specials)
        for n in np.flatnonzero(continue_texts).tolist():
            before = self._tokenizer.encode([contexts[n]])[0]
            if np.array_equal(found[n][: len(before)], before):
                found[n] = found[n][len(before) :]
            else:
                found[n] = self._tokenizer.encode([texts[n]], finds_specials)[0]
        return found

    def _without_ends(self, ids: Ids) -> Ids:
        """A model that has the end token among its own pieces finds it in any text."""
        if not len(places := np.flatnonzero(ids == self.end)):
            return ids
        spelled = self._spelled_end
        others = np.delete(ids, places)
        places = np.repeat(places - np.arange(len(places)), len(spelled))
        return np.insert(others, places, np.resize(spelled, len(places)))

    @cached_property
    def _spelled_end(self) -> Ids:
        text = self._tokenizer.decode([self.end])
        ids = np.concatenate(self._following(text, [True] * len(text)))
        if self.end in ids:
            raise UserError(
                f"the end token {quote(text)} is also a part of the text. Set data.end_token to a "
                "special token."
            )
        return ids

    def _spelling(self, number: int) -> str:
        text = self._text_of(number)
        if not text or "\ufffd" in text:  # A part of a character.
            return self._tokenizer.token(number) or f"<{number}>"
        return text.translate(VISIBLE)

    def _bytes_of(self, number: int) -> bytes:
        text, token = self._text_of(number), self._tokenizer.token(number) or ""
        if "\ufffd" not in text:
            return text.encode()
        if byte := re.fullmatch("<0x(..)>", token):
            return bytes.fromhex(byte[1])
        return (
            bytes(map(_BYTE_LEVEL.index, token))
            if set(token) <= set(_BYTE_LEVEL)
            else text.encode()
        )

    def _text_of(self, number: int) -> str:
        """After another token, since a decoder may drop a space from its first."""
        before, after = (self._tokenizer.decode([self.end, *x]) for x in ([], [number]))
        return after[len(before) :]


def _context(text: str) -> str:
    """What no token is likely to join to the start of this text."""
    return "a" if text[:1].isspace() else "\n"


def _matching_places(one: str, other: str) -> list[list[int]]:
    """In each text: its start, its end, and each line's end if they have as many lines."""
    lines = [[len(line) + 1 for line in text.split("\n")[:-1]] for text in (one, other)]
    if len(lines[0]) != len(lines[1]):
        lines = [[], []]
    return [[0, *np.cumsum(x), len(text)] for x, text in zip(lines, (one, other), strict=True)]


def _named_token(settings: Path, *keys: str) -> str | None:
    try:
        found: Any = next(filter(None, map(dict(json.loads(read_text(settings))).get, keys)), None)
        return found and str(found["content"] if isinstance(found, dict) else found)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise UserError(
            f"{settings} is damaged. Restore it, or set data.start_token and data.end_token."
        ) from error
