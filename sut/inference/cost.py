"""Multiply-accumulates (MACs) of the matrix products that an input needs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Int, Real

from sut.config import ExpertsConfig, ModelConfig
from sut.model import Symbols

# The steps that each token took, and 0 at padding.
Depths = Int[np.ndarray, "batch length"]
# The same in a type that large counts fit: 64-bit integers, or floats within a compiled program.
_WideDepths = Real[np.ndarray | Array, "batch length"]


def count_macs(config: ModelConfig, symbols: Symbols, depths: dict[str, Depths]) -> int:
    """For a batch with these depths in its "encoder" and, if it has one, its "decoder"."""
    return sum(macs_by_component(config, symbols, depths).values())


def macs_by_component(
    config: ModelConfig, symbols: Symbols, depths: dict[str, Depths]
) -> dict[str, int]:
    wide = {name: depth.astype(np.int64) for name, depth in depths.items()}
    return {name: int(macs) for name, macs in components(config, symbols, wide).items()}


def without_halting(config: ModelConfig, depths: dict[str, Depths]) -> dict[str, Depths]:
    return {name: np.where(depth > 0, config.steps, 0) for name, depth in depths.items()}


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
    steps = queries = projections = scores = zero
    for name, depth in depths.items():
        offsets = (2 * lengths[name] - 1).clip(0, 2 * attention.window + 1)
        steps += depth.sum()
        queries += depth.sum()
        scores += (depth.sum(1) * (2 * lengths[name] + offsets)).sum()
        # A halted token is projected once more, unless its whole sequence has halted.
        projections += (depth + ((depth > 0) & (depth < depth.max(1, keepdims=True)))).sum()
    if "decoder" in depths:
        queries += depths["decoder"].sum()
        scores += (depths["decoder"].sum(1) * 2 * lengths["encoder"]).sum()
        projections += lengths["encoder"].sum() * (1 if config.tied else config.steps)
        outputs = lengths["decoder"].sum() * symbols.size
    else:
        outputs = lengths["encoder"].clip(0, 1).sum() * (symbols.classes or symbols.size)
    return {
        "attention_experts": queries * attention.top_k * 2 * width * inner,
        "feed_forward_experts": steps * feed_forward.top_k * 2 * width * feed_forward.hidden,
        "keys_and_values": projections * 2 * width * inner,
        "attention_scores": scores * attention.top_k * inner,
        "routers": queries * _router(width, attention) + steps * _router(width, feed_forward),
        "halting_head": steps * width * (width + 2) * config.halting,
        "output_layer": outputs * width,
    }


def _router(width: int, config: ExpertsConfig) -> int:
    return width * (width + config.experts) if config.experts > 1 else 0
