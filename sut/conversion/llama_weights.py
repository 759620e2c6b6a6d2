"""The weights of an untied decoder, under our names and under those of `transformers`' Llama."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sut.config import ModelConfig

Arrays = dict[str, Any]  # Weights in NumPy, which take no memory on a device.
EMBEDDING, OUTPUT_LAYER = "model.embed_tokens.weight", "lm_head.weight"


class _Counterpart(NamedTuple):
    ours: str
    theirs: tuple[str, ...]  # Several are the equal parts of ours, along its outputs.
    is_linear: bool = False  # Theirs have the outputs first, and no axis for the one expert.
    is_rotated: bool = False


def from_llama(tensors: Arrays, shapes: dict[str, tuple[int, ...]], config: ModelConfig) -> Arrays:
    """In float32. `shapes` are those of our weights."""
    weights = {}
    for pair in _counterparts(config):
        x = np.concatenate([tensors[name] for name in pair.theirs]).astype(np.float32)
        if pair.is_rotated:
            x = _transposed_in_heads(x, 2, config.attention.head_dim // 2)
        x = x.T if pair.is_linear else x
        weights[pair.ours] = np.ascontiguousarray(x).reshape(shapes[pair.ours])
    return weights


def to_llama(weights: Arrays, config: ModelConfig) -> Arrays:
    tensors: Arrays = {}
    for pair in _counterparts(config):
        x = weights[pair.ours]
        if pair.is_linear:
            x = x.reshape(x.shape[-2:]).T if pair.ours.endswith("kernel") else x[0]
        if pair.is_rotated:
            x = _transposed_in_heads(x, config.attention.head_dim // 2, 2)
        tensors.update(zip(pair.theirs, np.split(x, len(pair.theirs)), strict=True))
    return tensors


def _transposed_in_heads(x: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Our rotary positions turn features `2n` and `2n + 1` together, theirs `n` and `n + D/2`."""
    return x.reshape(-1, rows, columns, x.shape[1]).swapaxes(1, 2).reshape(x.shape)


def _counterparts(config: ModelConfig) -> Iterator[_Counterpart]:
    yield _Counterpart("embedding.embedding", (EMBEDDING,))
    yield _Counterpart("decoder.final_norm.scale", ("model.norm.weight",))
    if not config.tie_embeddings:
        yield _Counterpart("output_embedding.embedding", (OUTPUT_LAYER,))
    for layer in range(config.steps):
        for pair in _in_a_block(config.bias):
            yield pair._replace(
                ours=f"decoder.blocks.{layer}.{pair.ours}",
                theirs=tuple(f"model.layers.{layer}.{name}" for name in pair.theirs),
            )


def _in_a_block(bias: bool) -> Iterator[_Counterpart]:
    yield _Counterpart("residuals.self_attention.norm.scale", ("input_layernorm.weight",))
    yield _Counterpart("residuals.feed_forward.norm.scale", ("post_attention_layernorm.weight",))
    for name in ("query", "key", "value", "out"):
        projection = (f"self_attn.{name[0]}_proj.weight",)
        rotated = name in ("query", "key")
        yield _Counterpart(f"self_attention.{name}.kernel", projection, True, rotated)
    for ours, theirs in [("kernel", "weight"), ("bias", "bias")][: 1 + bias]:
        gate, up, down = (f"mlp.{name}_proj.{theirs}" for name in ("gate", "up", "down"))
        yield _Counterpart(f"feed_forward.up.{ours}", (gate, up), True)
        yield _Counterpart(f"feed_forward.down.{ours}", (down,), True)
