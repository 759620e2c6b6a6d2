"""Whether examples fit what a model can take."""

import numpy as np
from jaxtyping import Array, Int

from sut.config import DecodeConfig, ModelConfig
from sut.config.limits import MAX_LENGTH, MAX_NEW_TOKENS
from sut.data.blocks import Blocks
from sut.data.examples import Examples
from sut.errors import LineError, UserError
from sut.system.printable import warn


def longest_by_stack(config: ModelConfig, examples: Examples) -> dict[str, int]:
    if isinstance(examples, Blocks):  # They may be very many, and none is longer than the first.
        examples = examples.thinned(1)
    source, target = examples.source.lengths, examples.target.lengths
    decoded = source + target - 1 if config.layout == "decoder" else target
    lengths = {"encoder": source, "decoder": decoded}
    return {stack: int(lengths[stack].max(initial=0)) for stack in config.stacks}


def answer_limits(
    model: ModelConfig, decode: DecodeConfig, lengths: Int[np.ndarray | Array, " sources"]
) -> Int[np.ndarray | Array, " sources"]:
    """The most tokens in the answer to a source of each length, with the end token."""
    limits = (decode.length_ratio * lengths).astype(int) + decode.length_extra
    if decode.max_new_tokens is not None:
        limits = 0 * limits + decode.max_new_tokens + 1
    if most := model.attention.max_tokens:
        given = 0 if "encoder" in model.stacks else (lengths - 1).clip(0)
        return limits.clip(None, most - given)
    return limits


def decoded_positions(model: ModelConfig, decode: DecodeConfig, length: int) -> int:
    """The room that a decoder needs for sources of up to this length, and their answers."""
    given = 0 if "encoder" in model.stacks else length - 1
    if decode.max_new_tokens is not None:
        return given + decode.max_new_tokens + 1
    return given + int(decode.length_ratio * length) + decode.length_extra


def too_long_advice(tokens: int) -> str:
    """For a text that is over `data.max_length`."""
    if tokens > MAX_LENGTH:
        return f"Shorten it: no row can have over {MAX_LENGTH:,}."
    return "Shorten it or raise that limit."


def check_length(config: ModelConfig, length: int) -> None:
    if (most := config.attention.max_tokens) and length > most:
        raise UserError(
            f"a sequence has {length} tokens, and the masks of model.attention.pattern cover "
            f"{most}. Use shorter inputs, or train with larger masks."
        )


def check_examples(config: ModelConfig, examples: Examples, origin: str = "targets") -> None:
    check_length(config, max(longest_by_stack(config, examples).values()))
    if config.layout != "tagger":
        return
    excess = examples.target.lengths - examples.source.lengths
    for row in np.flatnonzero(excess).tolist():
        fault = f"{abs(excess[row])} too {'many' if excess[row] > 0 else 'few'} tags"
        raise LineError(origin, row + 1, f"{fault}. Give one for each token of the source.")


def longer_answers_advice(model: ModelConfig, decode: DecodeConfig) -> str:
    keys = "decode.length_extra or decode.length_ratio"
    if decode.max_new_tokens is not None:
        keys = "decode.max_new_tokens"
    masks = ", within the masks of model.attention.pattern" if model.attention.max_tokens else ""
    return f"Raise {keys}{masks}."


def warn_of_long_references(
    model: ModelConfig, decode: DecodeConfig, split: str, examples: Examples
) -> None:
    limits = answer_limits(model, decode, examples.source.lengths)
    # An answer that ends just at the limit cannot be told from one that was cut there.
    excess = examples.target.lengths + 1 - limits
    if count := np.count_nonzero(excess > 0):
        key = "length_extra" if decode.max_new_tokens is None else "max_new_tokens"
        enough = getattr(decode, key) + excess.max()
        advice = f"{longer_answers_advice(model, decode)} decode.{key}={enough} would fit them all."
        if key == "max_new_tokens" and enough > MAX_NEW_TOKENS:
            advice = f"No answer can have over {MAX_NEW_TOKENS:,} tokens, so shorten the longest."
        warn(
            f"{count:,} of {len(examples):,} references in {split} reach the length limit of "
            f"decoding, so such answers will be truncated. {advice}"
        )
