"""A SentencePiece vocabulary that spells any text, falling back to bytes."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from jaxtyping import Bool
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from sut.errors import UserError

FILE_NAME = "vocabulary.model"
UNKNOWN, START, END = range(3)
_SPACE = "\u2581"  # Left in the text when an unknown word is spelled in bytes.
Pieces = Literal["bpe", "word"]


class Vocabulary:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = SentencePieceProcessor()
        self._processor.load_from_serialized_proto(model)

    @classmethod
    def train(cls, sentences: Iterable[str], size: int, pieces: Pieces) -> Self:
        """A small corpus may give fewer than `size` pieces."""
        # Read first: SentencePiece would report a fault or a Ctrl-C in reading as its own.
        model, spaced = io.BytesIO(), list(map(_spaced, sentences))
        try:
            SentencePieceTrainer.train(
                sentence_iterator=iter(spaced),
                model_writer=model,
                model_type=pieces,
                vocab_size=size,
                hard_vocab_limit=False,
                byte_fallback=True,
                character_coverage=1 if pieces == "word" else 0.9999,
                normalization_rule_name="identity",  # Outputs are scored against raw references.
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"cannot train a vocabulary on this text. Raise data.vocabulary_size={size}, which "
                f"must hold 259 pieces and each character ({str(error).rpartition('] ')[2][:60]})."
            ) from error
        return cls(model.getvalue())

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls((folder / FILE_NAME).read_bytes())
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{folder / FILE_NAME} is missing or damaged. Restore it from a copy."
            ) from error

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line's ids, closed by `END`."""
        threads = -1 if len(lines) > 1 else 1
        return self._processor.encode(list(map(_spaced, lines)), add_eos=True, num_threads=threads)

    def decode(self, ids: Sequence[int]) -> str:
        """Always one line, even if byte pieces spell a line break."""
        return _spaced(self._processor.decode(list(ids)).replace(_SPACE, " "))

    def spell(self, ids: Sequence[int]) -> list[str]:
        return self._processor.id_to_piece(list(ids))

    def answer_tokens(self, size: int) -> Bool[np.ndarray, " size"]:
        ids = np.arange(size)
        return (ids >= END) & (ids < len(self))


def _spaced(text: str) -> str:
    """Any run of white space, a tab or a stray line separator too, becomes one space."""
    return " ".join(text.split())
