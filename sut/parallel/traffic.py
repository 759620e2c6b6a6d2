"""The bytes that each device sends in one update, worked out from shapes."""

import math

import jax.numpy as jnp

from sut.config import ModelConfig
from sut.kernels.exchange import rows_per_round
from sut.model.weights import Weights
from sut.parallel.partitioner import Partitioner


def sent_bytes(
    config: ModelConfig,
    partitioner: Partitioner,
    weights: Weights,
    tokens: dict[str, int],
    microbatches: int,
    passes_twice: bool,
) -> dict[str, int]:
    """With ring collectives, even routing and nothing halted. `tokens` is each stack's batch."""
    sizes = partitioner.mesh.shape
    gathered = summed = 0.0
    for name, spec in partitioner.specs(weights).items():
        shard = 4 * weights[name].size / math.prod(sizes[axis] for axis in spec if axis)
        copies = math.prod(size for axis, size in sizes.items() if axis not in spec)
        others = shard * (sizes["fsdp"] - 1) if "fsdp" in spec else 0
        gathered += others
        summed += others + 2 * shard * (copies - 1) / copies
    parts = partitioner.mesh.size * microbatches
    exchanged = sum(
        _one_step(config, sizes["expert"], tokens[stack] // parts, attentions)
        for attentions, stack in enumerate(config.stacks, start=1)
    )
    # The backward pass sends the rows again and then their gradients. A loss on the whole batch
    # needs a first forward pass over its microbatches, and remat one more.
    passes = 2.5 + (microbatches > 1 and passes_twice) + config.remat
    return {
        "weights": round(gathered),
        "gradients": round(summed),
        "expert_rows": round(exchanged * passes * config.layers * microbatches),
    }


def _one_step(config: ModelConfig, devices: int, tokens: int, attentions: int) -> int:
    """Rows there and back, in one forward pass."""
    inner = config.attention.heads * config.attention.head_dim
    layers = [(config.attention, 2 * attentions * (config.width + inner))]
    numbers = sum(
        rows_per_round(tokens * layer.top_k, devices) * (devices - 1) * width
        for layer, width in [*layers, (config.feed_forward, 2 * config.width)]
        if layer.experts > 1
    )
    return numbers * jnp.dtype(config.dtype).itemsize
