"""A SentencePiece vocabulary: ours, which spells any text by falling back to bytes, or a user's."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Bool
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from sut.data.vocabulary import (
    END,
    SPECIALS,
    UNKNOWN,
    Ids,
    Vocabulary,
    edit_bits,
    spaced,
    spelling_bits,
)
from sut.errors import UserError, quote
from sut.system.text import composed

_SPACE = "\u2581"  # Left in the text when an unknown word is spelled in bytes.
Pieces = Literal["bpe", "unigram", "word"]

# SentencePiece learns nothing from a sentence with more bytes, or with its mark for the unknown.
_MAX_BYTES, _RESERVED = 4192, "\u2585"
_PART = re.compile(rf".{{1,{_MAX_BYTES // 4}}}(?= |$)|.{{{_MAX_BYTES // 4}}}")
# Appended to a serialised model, each of these sets one field. SentencePiece only carries the
# normaliser's name, so the vocabulary itself can say how its text is to be read.
_NFC = ModelProto(normalizer_spec={"name": "nfc"}).SerializeToString()
_NO_DUMMY_PREFIX = ModelProto(normalizer_spec={"add_dummy_prefix": False}).SerializeToString()
_INNER_BYTES = bytes(range(0x80, 0xC0))  # They continue a character.
_FIXED_PIECES = len(SPECIALS) + 256


class SubwordVocabulary(Vocabulary):
    FILE_NAME = "vocabulary.model"

    def __init__(self, model: bytes, running: bool = False) -> None:
        self.model, self.as_trained = model, model.removesuffix(_NFC)
        self.composes, self._running = model.endswith(_NFC), running
        self._processor = pieces = SentencePieceProcessor()
        pieces.load_from_serialized_proto(model + _NO_DUMMY_PREFIX * running)
        # A user's model may have its special pieces elsewhere, or lack some, which it marks by -1.
        special = [pieces.unk_id(), pieces.bos_id(), pieces.eos_id()]
        self._theirs = special + [n for n in range(pieces.get_piece_size()) if n not in special]
        self._ours = {theirs: ours for ours, theirs in enumerate(self._theirs)}
        self._is_reordered = special != [0, 1, 2]

    @classmethod
    def train(
        cls,
        texts: Iterable[str],
        size: int,
        pieces: Pieces,
        running: bool = False,
        symbolic: bool = False,
    ) -> Self:
        """A small corpus may give fewer than `size` pieces. Bytes spell what does not fit.

        In `symbolic` text, a piece may mix letters, digits and punctuation, as `TURN_LEFT` does.
        """
        # Read first: SentencePiece would report a fault or a Ctrl-C in reading as its own.
        parts = [part for text in texts for part in _parts(spaced(text))]
        options: dict[str, Any] = {"character_coverage": 1 if pieces == "word" else 0.9999}
        if running:
            options |= {"add_dummy_prefix": False, "remove_extra_whitespaces": False}
        if symbolic:
            options |= {"split_by_unicode_script": False, "split_by_number": False}
        try:
            with suppress(RuntimeError, ValueError):  # The characters may outnumber the pieces.
                return cls(_train(parts, size, pieces, options))
            alphabet = (size - _FIXED_PIECES) * 3 // 4  # The rest is for longer pieces.
            return cls(_train(_with_alphabet(parts, alphabet), size, pieces, options))
        except (RuntimeError, ValueError) as error:
            cause = str(error).rpartition("] ")[2].strip()
            raise UserError(
                f"cannot train a vocabulary on this text. SentencePiece says {quote(cause)}. "
                "Check the training files."
            ) from error

    def for_running_text(self) -> Self:
        """Llama's model puts a space before a text, and would so before each block of one."""
        return type(self)(self.model, running=True)

    def composing(self) -> Self:
        return type(self)(self.as_trained + _NFC)

    def __len__(self) -> int:
        return len(self._theirs)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        return [[*ids, END] for ids in self._encode(list(map(spaced, lines)))]

    def encode_running(self, text: str) -> list[int]:
        return self._encode([text])[0]

    def decode(self, ids: Sequence[int]) -> str:
        return spaced(self.decode_running(ids))  # Byte pieces may spell a line break.

    def decode_running(self, ids: Sequence[int]) -> str:
        theirs = [self._theirs[number] for number in ids]
        return self._processor.decode([n for n in theirs if n >= 0]).replace(_SPACE, " ")

    def tokenise(self, text: str, continues: bool = False) -> tuple[list[int], list[int]]:
        found = list(self._surfaces(text))
        return [n for n, _ in found], [len(x.translate(None, _INNER_BYTES)) for _, x in found]

    def lost_bits(self, text: str) -> int:
        """A user's model may also normalise running text, and every model reads `▁` as a space."""
        surfaces = list(self._surfaces(text if self._running else spaced(text)))
        bits = spelling_bits(x.decode() for number, x in surfaces if number == UNKNOWN)
        kept = b"".join(x for _, x in surfaces).decode().replace(_SPACE, " ")
        return bits + edit_bits(kept, text) if self._running else bits

    def spell(self, ids: Sequence[int]) -> list[str]:
        piece = self._processor.id_to_piece
        return [SPECIALS[n] if n < len(SPECIALS) else piece(self._theirs[n]) for n in ids]

    def answer_tokens(self, size: int) -> Bool[np.ndarray, " size"]:
        allowed, first = super().answer_tokens(size), len(SPECIALS)
        is_control = np.array(self._processor.is_control(self._theirs[first:]), bool)
        allowed[first : len(self)] &= ~is_control
        return allowed

    def _bytes_of(self, number: int) -> bytes:
        (piece,) = self.spell([number])
        if number in self._bytes:
            return bytes.fromhex(piece[3:5])
        return piece.replace(_SPACE, " ").encode()

    def _surfaces(self, text: str) -> Iterator[tuple[int, bytes]]:
        """Each token, with the UTF-8 that it stands for, even if it is unknown."""
        pieces = self._processor.encode(composed(text) if self.composes else text, out_type=str)
        for number, piece in zip(self.encode_running(text), pieces, strict=True):
            is_byte = number in self._bytes
            yield number, bytes.fromhex(piece[3:5]) if is_byte else piece.encode()

    @cached_property
    def _bytes(self) -> set[int]:
        return {n for n, x in enumerate(self._theirs) if x >= 0 and self._processor.is_byte(x)}

    def _encode_pieces(self, texts: list[str], continue_texts: list[bool]) -> Sequence[Ids]:
        return [np.array(ids, np.int32) for ids in self._encode(texts)]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        texts = list(map(composed, texts)) if self.composes else texts
        found = self._processor.encode(texts, num_threads=-1 if len(texts) > 1 else 1)
        return [[self._ours[n] for n in ids] for ids in found] if self._is_reordered else found


def _train(parts: list[str], size: int, pieces: Pieces, options: dict[str, Any]) -> bytes:
    SentencePieceTrainer.train(
        sentence_iterator=iter(parts),
        model_writer=(model := io.BytesIO()),
        model_type=pieces,
        vocab_size=size,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",  # Outputs are scored against raw references.
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def _with_alphabet(parts: list[str], size: int) -> list[str]:
    """Rarer characters become spaces. SentencePiece's own coverage cannot go below 98%."""
    counts = Counter(chain.from_iterable(parts))
    spaces = {ord(character): " " for character, _ in counts.most_common()[size:]}
    return [part.translate(spaces) for part in parts]


def is_learnt_whole(sentence: str) -> bool:
    return len(sentence.encode()) <= _MAX_BYTES and _RESERVED not in sentence


def _parts(sentence: str) -> list[str]:
    """Cut at spaces where there are any. No piece spans a space, so that loses nothing."""
    if is_learnt_whole(sentence):
        return [sentence]
    return _PART.findall(sentence.replace(_RESERVED, " "))
