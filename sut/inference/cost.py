"""Multiply-accumulates (MACs) of the matrix products that an input needs."""

import numpy as np
from jaxtyping import Int

from sut.config import ExpertsConfig, ModelConfig
from sut.model import Symbols

# The steps that each token took, and 0 at padding.
Depths = Int[np.ndarray, "batch length"]


def count_macs(config: ModelConfig, symbols: Symbols, depths: dict[str, Depths]) -> int:
    """For a batch with these depths in its "encoder" and, if it has one, its "decoder"."""
    source = depths["encoder"].astype(np.int64)
    total = _stack(config, source)
    if "decoder" not in depths:
        return total + int(source.any(1).sum()) * config.width * (symbols.classes or symbols.size)
    target = depths["decoder"].astype(np.int64)
    source_lengths = np.count_nonzero(source, axis=1)
    cross = target.sum(1) @ _query(config, source_lengths, offsets=0)
    cross += source_lengths.sum() * _key_and_value(config) * (1 if config.tied else config.steps)
    output = np.count_nonzero(target) * config.width * symbols.size
    return int(total + _stack(config, target) + cross + output)


def without_halting(config: ModelConfig, depths: dict[str, Depths]) -> dict[str, Depths]:
    return {name: np.where(depth > 0, config.steps, 0) for name, depth in depths.items()}


def _stack(config: ModelConfig, depths: Depths) -> int:
    """Everything but cross-attention."""
    width, feed_forward = config.width, config.feed_forward
    lengths = np.count_nonzero(depths, axis=1)
    per_step = _query(config, lengths, 2 * np.minimum(config.attention.window, lengths - 1) + 1)
    per_step += _router(width, feed_forward) + 2 * feed_forward.top_k * width * feed_forward.hidden
    per_step += (width * width + 2 * width) * config.halting
    # A halted token is projected once more, unless its whole sequence has halted.
    projections = np.minimum(depths + 1, depths.max(1, keepdims=True))[depths > 0].sum()
    return int(depths.sum(1) @ per_step + projections * _key_and_value(config))


def _query(
    config: ModelConfig,
    positions: Int[np.ndarray, " batch"],
    offsets: Int[np.ndarray, " batch"] | int,
) -> Int[np.ndarray, " batch"]:
    """One token's attention: its router, then projections, scores and values for each expert."""
    attention = config.attention
    inner = attention.top_k * attention.heads * attention.head_dim
    return _router(config.width, attention) + inner * (2 * config.width + 2 * positions + offsets)


def _key_and_value(config: ModelConfig) -> int:
    return 2 * config.width * config.attention.heads * config.attention.head_dim


def _router(width: int, config: ExpertsConfig) -> int:
    return width * (width + config.experts) if config.experts > 1 else 0
