"""From the data settings to a vocabulary."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sut.config import DataConfig
from sut.data.subword_vocabulary import Pieces, SubwordVocabulary
from sut.data.vocabulary import Vocabulary
from sut.data.word_vocabulary import WordVocabulary
from sut.errors import UserError, quote
from sut.system.remote import local_copy

TOKENIZER_KEYS = ("tokenizer", "vocabulary", "vocabulary_size")
STORED_FILES = (SubwordVocabulary.FILE_NAME, WordVocabulary.FILE_NAME)


class Tokenizer(NamedTuple):
    config: DataConfig
    usual: Pieces  # The task's, unless `data.tokenizer` is set.
    running: bool = False
    symbolic: bool = False

    @property
    def kind(self) -> type[Vocabulary]:
        is_whole = self.config.tokenizer in ("word", "char") and not self.config.vocabulary
        return WordVocabulary if is_whole else SubwordVocabulary

    @property
    def has_fixed_size(self) -> bool:
        """Whether the model has `data.vocabulary_size` embeddings, whatever the text."""
        return self.kind is SubwordVocabulary and not self.config.vocabulary

    @property
    def cache_inputs(self) -> dict[str, object]:
        chosen = {
            "tokenizer": self.config.tokenizer,
            "running": self._keeps_spacing,
            "symbolic": self.symbolic,
        }
        return {name: value for name, value in chosen.items() if value}

    @property
    def _keeps_spacing(self) -> bool:
        return self.running or self.config.tokenizer == "char"

    def given(self, stored: Path | None) -> Vocabulary | None:
        """That of a run, or else the user's own."""
        if stored:
            return self.kind.read(stored)
        if not (name := self.config.vocabulary):
            return None
        try:
            return SubwordVocabulary(local_copy(name).read_bytes())
        except OSError as error:
            raise UserError(
                f"cannot read {quote(name)}: {error.strerror}. Check data.vocabulary."
            ) from error
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"{quote(name)} is no SentencePiece model. Set data.vocabulary to a .model file."
            ) from error

    def train(self, texts: Iterable[str]) -> Vocabulary:
        size, name = self.config.vocabulary_size, self.config.tokenizer
        if name == "word" or name == "char":
            return WordVocabulary.train(texts, size, name, self._keeps_spacing)
        return SubwordVocabulary.train(texts, size, name or self.usual, self.running, self.symbolic)
