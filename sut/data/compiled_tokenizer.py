"""The `tokenizers` library, whose calls changed at 1.0. `transformers` still needs the earlier."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Int


class CompiledTokenizer:
    """It adds no special tokens, and never truncates or pads."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self._json = json.dumps(spec | {"truncation": None, "padding": None})
        self._is_version_1 = hasattr(tokenizers.Tokenizer, "compile")
        self._tokenizer = self._load()
        self.ids: dict[str, int] = self._tokenizer.get_vocab()

    def encode(
        self, texts: Sequence[str], finds_specials: bool = False
    ) -> list[Int[np.ndarray, " _"]]:
        """On every core. Unless it `finds_specials`, the text of a special token is only text."""
        if self._is_version_1:
            found = self._tokenizer.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=not finds_specials
            )
            return [np.from_dlpack(x.ids_dlpack) for x in found]
        tokenizer = self._tokenizer if finds_specials else self._without_specials
        found = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(x.ids, np.int64) for x in found]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def decoder(self) -> Callable[[int], str | None]:
        """From each id in turn to the text that it completes."""
        if self._is_version_1:
            return self._tokenizer.decode_stream().step
        stream: Any = tokenizers.decoders.DecodeStream
        return partial(stream(skip_special_tokens=False).step, self._tokenizer)

    def token(self, number: int) -> str | None:
        return self._tokenizer.id_to_token(number)

    @cached_property
    def _without_specials(self) -> Any:
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _load(self) -> Any:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self._json)
            return tokenizer.compile() if self._is_version_1 else tokenizer
        except Exception as error:  # Before 1.0, the library raises nothing narrower.
            raise ValueError(error) from error
