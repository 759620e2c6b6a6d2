"""Our vocabularies in the format of the `tokenizers` library, giving the same ids."""

import json
from itertools import takewhile
from typing import Any

from pydantic import BaseModel
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from sut.data.compiled_tokenizer import CompiledTokenizer
from sut.data.pretrained_vocabulary import PretrainedVocabulary
from sut.data.subword_vocabulary import SubwordVocabulary
from sut.data.vocabulary import SPECIALS
from sut.data.word_vocabulary import WordVocabulary
from sut.errors import UserError
from sut.tasks.text_task import TextTask

Json = dict[str, Any]
_SPACE = "\u2581"
_WHITE = r"\s\x1c-\x1f"  # Python's white space has four more characters than Unicode's.
# A text may hold `<s>` as a word, but no word has a space inside.
_WORD_SPECIALS = ("<unknown word>", "<start of text>", "<end of text>")


class _AddedToken(BaseModel):
    id: int
    content: str


class _Piece(BaseModel):
    id: str


class _Processor(BaseModel):
    single: list[dict[str, _Piece]] = []  # The template for one text.
    processors: list["_Processor"] = []


class TokenizerFile(BaseModel):
    """What a `tokenizer.json` says of its special tokens."""

    added_tokens: list[_AddedToken] = []
    post_processor: _Processor | None = None

    def first_tokens(self) -> list[str]:
        """Those that it puts before a text."""
        steps = (
            [self.post_processor, *self.post_processor.processors] if self.post_processor else []
        )
        pieces = (piece for step in steps for piece in step.single)
        return [x["SpecialToken"].id for x in takewhile(lambda x: "SpecialToken" in x, pieces)]


def tokenizer_files(task: TextTask, max_length: int) -> dict[str, Json]:
    """What `AutoTokenizer` needs to encode a prompt as `task` does, by the name of each file."""
    vocabulary, running = task.vocabulary, bool(task.block_size)
    if isinstance(vocabulary, WordVocabulary):
        tokenizer = _from_words(json.loads(vocabulary.model))
    elif isinstance(vocabulary, SubwordVocabulary):
        tokenizer = _from_pieces(vocabulary, running)
    else:
        tokenizer = json.loads(vocabulary.model) | {"truncation": None, "padding": None}
        if not running:
            steps = [*_single_spaces(), *filter(None, [tokenizer.get("normalizer")])]
            tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
    start, end = map(CompiledTokenizer(tokenizer).token, (vocabulary.start, vocabulary.end))
    first = {str(start): vocabulary.start} if task.config.add_start_token else {}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # Any other would rebuild some of the file.
        "bos_token": start,
        "eos_token": end,
        "pad_token": end,
        "split_special_tokens": not (running and isinstance(vocabulary, PretrainedVocabulary)),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_length,
    }
    return {
        "tokenizer.json": tokenizer | {"post_processor": _beginning_with(first)},
        "tokenizer_config.json": settings,
    }


def _from_words(stored: Json) -> Json:
    by_word, running = stored["unit"] == "word", stored["running"]
    tokens = [*(_WORD_SPECIALS if by_word else SPECIALS), *stored["tokens"]]
    words = {"Regex": f"{' ?' * running}[^{_WHITE}]+{f'|[{_WHITE}]' * running}"}
    split = {"type": "Split", "pattern": words, "behavior": "Removed", "invert": True}
    return _tokenizer(
        tokens,
        {"type": "WordLevel"} if by_word else {"type": "BPE", "merges": []},
        normalizers=[*_single_spaces() * (not running), {"type": "NFC"}],
        pre_tokenizer=split if by_word else None,
        decoder=None if by_word and not running else {"type": "Fuse"},  # None joins with spaces.
    )


def _from_pieces(vocabulary: SubwordVocabulary, running: bool) -> Json:
    """SentencePiece first joins the pair whose piece scores best, which orders the merges."""
    proto = ModelProto.FromString(vocabulary.model)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    scores = {x.piece: x.score for x in proto.pieces if x.type == x.NORMAL}
    joined = sorted((piece for piece in scores if len(piece) > 1), key=lambda x: -scores[x])
    faults = {
        f"is of the type {trainer.ModelType.Name(trainer.model_type).lower()}": (
            trainer.model_type != trainer.BPE
        ),
        "has rules of normalisation": normalizer.precompiled_charsmap,
        "has its own rules for spaces": trainer.treat_whitespace_as_suffix
        or not normalizer.escape_whitespaces,
        "has user-defined pieces": any(x.type in (x.USER_DEFINED, x.UNUSED) for x in proto.pieces),
        "has pieces of equal rank": len({scores[piece] for piece in joined}) < len(joined),
    }
    for fault in (fault for fault, holds in faults.items() if holds):
        raise UserError(
            f"the SentencePiece vocabulary {fault}, so no tokenizer.json would give the same ids. "
            "Train with data.tokenizer=bpe, char or word, or a tokenizer.json as data.vocabulary."
        )
    halves = ((piece[:n], piece[n:]) for piece in joined for n in range(1, len(piece)))
    merges = [[left, right] for left, right in halves if left in scores and right in scores]
    has_prefix = normalizer.add_dummy_prefix and not running
    normalizers = [
        *_single_spaces() * (not running),
        *[{"type": "NFC"}] * vocabulary.composes,
        *[_replace("\\A +| +(?= )", "")] * normalizer.remove_extra_whitespaces,
        *[{"type": "Prepend", "prepend": _SPACE}] * has_prefix,
        _replace(" ", _SPACE),
        *[_replace(f"{_SPACE}+\\z", "")] * normalizer.remove_extra_whitespaces,
    ]
    decoders = [
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        _replace(_SPACE, " "),
        *[_replace("\\A ", "")] * has_prefix,
    ]
    return _tokenizer(
        vocabulary.spell(range(len(vocabulary))),
        {"type": "BPE", "merges": merges, "byte_fallback": trainer.byte_fallback, "fuse_unk": True},
        normalizers=normalizers,
        pre_tokenizer=None,
        decoder={"type": "Sequence", "decoders": decoders},
    )


def _tokenizer(tokens: list[str], model: Json, normalizers: list[Json], **stages: Any) -> Json:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    specials = enumerate(tokens[: len(SPECIALS)])
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": x, "special": True, **flags} for n, x in specials],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        **stages,
        "model": model | {"unk_token": tokens[0], "vocab": {x: n for n, x in enumerate(tokens)}},
    }


def _single_spaces() -> list[Json]:
    return [_replace(f"[{_WHITE}]+", " "), _replace("\\A | \\z", "")]


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _beginning_with(tokens: dict[str, int]) -> Json:
    first = [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]
    a, b = ([*first, {"Sequence": {"id": text, "type_id": 0}}] for text in "AB")
    return {
        "type": "TemplateProcessing",
        "single": a,
        "pair": a + b,
        "special_tokens": {x: {"id": x, "ids": [n], "tokens": [x]} for x, n in tokens.items()},
    }
