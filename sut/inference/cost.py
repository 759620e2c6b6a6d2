"""Multiply-accumulates (MACs) of the matrix products that an input needs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Int, Real

from sut.config import AttentionConfig, ExpertsConfig, ModelConfig
from sut.model import Symbols
from sut.model.step_count import step_limits

# The steps that each token took, and 0 at padding.
Depths = Int[np.ndarray, "batch length"]
# The same in a type that large counts fit: 64-bit integers, or floats within a compiled program.
_WideDepths = Real[np.ndarray | Array, "batch length"]


def count_macs(config: ModelConfig, symbols: Symbols, depths: dict[str, Depths]) -> int:
    """For a batch with these depths in its "encoder", its "decoder" or both."""
    return sum(macs_by_component(config, symbols, depths).values())


def macs_by_component(
    config: ModelConfig, symbols: Symbols, depths: dict[str, Depths]
) -> dict[str, int]:
    wide = {name: depth.astype(np.int64) for name, depth in depths.items()}
    return {name: int(macs) for name, macs in components(config, symbols, wide).items()}


def without_halting(config: ModelConfig, depths: dict[str, Depths]) -> dict[str, Depths]:
    return {
        name: np.where(depth > 0, step_limits(config, depth > 0, config.stacks[name]), 0)
        for name, depth in depths.items()
    }


def without_sparsity(config: ModelConfig) -> ModelConfig:
    """The same weights, with every token taking every expert."""
    layers = {"attention": config.attention, "feed_forward": config.feed_forward}
    return config.model_copy(
        update={name: x.model_copy(update={"top_k": x.experts}) for name, x in layers.items()}
    )


def components(
    config: ModelConfig, symbols: Symbols, depths: Mapping[str, _WideDepths]
) -> dict[str, Any]:
    """Works on NumPy arrays and on traced ones."""
    width, attention, feed_forward = config.width, config.attention, config.feed_forward
    inner = attention.heads * attention.head_dim
    lengths = {name: (depth > 0).sum(1, dtype=depth.dtype) for name, depth in depths.items()}
    zero: Any = 0
    steps = passes = queries = projections = scores = zero
    ends = config.opening + config.closing
    for name, depth in depths.items():
        length = lengths[name]
        blocks = depth * config.group + (depth > 0) * ends
        steps += depth.sum()
        passes += blocks.sum()
        queries += blocks.sum()
        scores += _self_attention(attention, blocks, length, config.stacks[name])
        # A halted token is projected once more, unless its whole sequence has halted.
        early = (depth > 0) & (depth < depth.max(1, keepdims=True))
        projections += (blocks + early * config.group).sum()
        if name == "decoder" and "encoder" in depths:
            queries += blocks.sum()
            scores += (blocks.sum(1) * 2 * lengths["encoder"]).sum()
            readers = ends + (config.group if config.tied else config.steps)
            projections += lengths["encoder"].sum() * readers
    if "decoder" in depths:
        outputs = lengths["decoder"].sum() * symbols.size
    else:
        answers = lengths["encoder"].clip(0, None if config.layout == "tagger" else 1)
        outputs = answers.sum() * (symbols.classes or symbols.size)
    return {
        "attention_experts": queries * attention.top_k * 2 * width * inner,
        "feed_forward_experts": passes * feed_forward.top_k * 2 * width * feed_forward.hidden,
        "keys_and_values": projections * 2 * width * inner,
        "attention_scores": scores * attention.top_k * inner,
        "routers": queries * _router(width, attention) + passes * _router(width, feed_forward),
        "halting_head": steps * width * (width + 2) * config.halting,
        "output_layer": outputs * width,
    }


def _self_attention(config: AttentionConfig, blocks: Any, length: Any, causal: bool) -> Any:
    """The keys, values and relative positions that the tokens meet in all their `blocks`."""
    offsets = (2 * length - 1).clip(0, 2 * config.window + 1)
    has_relay = config.pattern == "star" and not causal
    seen = length.clip(0, config.reach and config.reach * (1 if causal else 2) + 1 + has_relay)
    total = (blocks.sum(1) * (2 * seen + offsets)).sum()
    if has_relay:
        is_relay = np.arange(1, blocks.shape[1] + 1)[None] == length[:, None]
        total += ((blocks * is_relay).sum(1) * 2 * (length - seen)).sum()
    return total


def _router(width: int, config: ExpertsConfig) -> int:
    return width * (width + config.experts) if config.experts > 1 else 0
