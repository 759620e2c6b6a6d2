"""From the data settings to a vocabulary."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sut.config import DataConfig
from sut.data.pretrained_vocabulary import SETTINGS_FILE, PretrainedVocabulary
from sut.data.subword_vocabulary import Pieces, SubwordVocabulary
from sut.data.vocabulary import Vocabulary
from sut.data.word_vocabulary import WordVocabulary
from sut.errors import UserError, quote
from sut.system.remote import exists, local_copy

_JSON_KEYS = ("start_token", "end_token", "padded_vocabulary_size")
TOKENIZER_KEYS = (
    "tokenizer",
    "vocabulary",
    "vocabulary_size",
    "add_start_token",
    *_JSON_KEYS,
)
_KINDS = (SubwordVocabulary, WordVocabulary, PretrainedVocabulary)
STORED_FILES = (*(kind.FILE_NAME for kind in _KINDS), SETTINGS_FILE)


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
        name = self.config.vocabulary
        if name and _is_pretrained(name, stored):
            return self._pretrained(str(stored or name))
        for key in _JSON_KEYS:
            if value := getattr(self.config, key):
                raise UserError(
                    f"data.{key}={value} is for a tokenizer.json. Give one as data.vocabulary, or "
                    "leave that key out."
                )
        if stored:
            return self.kind.read(stored)
        if not name:
            return None
        try:
            return SubwordVocabulary(local_copy(name).read_bytes())
        except OSError as error:
            raise UserError(
                f"cannot read {quote(name)}: {error.strerror}. Check data.vocabulary."
            ) from error
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"{quote(name)} is no SentencePiece model. Set data.vocabulary to a .model file, "
                "or to a tokenizer.json."
            ) from error

    def train(self, texts: Iterable[str]) -> Vocabulary:
        size, name = self.config.vocabulary_size, self.config.tokenizer
        if name == "word" or name == "char":
            return WordVocabulary.train(texts, size, name, self._keeps_spacing)
        return SubwordVocabulary.train(texts, size, name or self.usual, self.running, self.symbolic)

    def _pretrained(self, name: str) -> Vocabulary:
        """Only these two files are fetched, since a model's folder also holds its weights."""
        if not _is_json(name) or Path(name).is_dir():
            name = f"{name.rstrip('/')}/{PretrainedVocabulary.FILE_NAME}"
        if not exists(name):
            raise UserError(
                f"there is no {quote(name)}. Check data.vocabulary, or take a model's own "
                "tokenizer with train.init_from."
            )
        beside = f"{name.rpartition('/')[0]}/{SETTINGS_FILE}"
        settings = local_copy(beside) if exists(beside) else None
        config = self.config
        found = PretrainedVocabulary.open(
            local_copy(name), settings, config.start_token, config.end_token
        )
        if (rows := config.padded_vocabulary_size) and rows < len(found):
            raise UserError(
                f"data.padded_vocabulary_size={rows} is less than the {len(found)} tokens of "
                f"{name}. Raise it, or leave it out."
            )
        return found


def _is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def _is_pretrained(name: str, stored: Path | None) -> bool:
    if _is_json(name) or (not stored and Path(name).is_dir()):
        return True
    return exists(f"{stored or name}/{PretrainedVocabulary.FILE_NAME}")
