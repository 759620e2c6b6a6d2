"""What an update counts for the log. Each is a sum, so that devices and updates pool by adding."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from sut.inference.cost import components
from sut.model import PADDING, ModelOutput, Transformer

Tallies = dict[str, Array]


def count(model: Transformer, output: ModelOutput, target: Int[Array, "batch length"]) -> Tallies:
    real, picked = target != PADDING, jnp.take_along_axis(output.logits, target[..., None], -1)
    # A maximum costs XLA far less than an argmax.
    correct = real & (picked[..., 0] >= output.logits.max(-1))
    depths = {name: stack.depth.astype(float) for name, stack in output.stacks.items()}
    tallies: Tallies = {
        "targets": real.sum(dtype=float),
        "correct": correct.sum(dtype=float),
        "macs": sum(components(model.config, model.symbols, depths).values(), jnp.zeros(())),
    }
    steps = jnp.arange(1, model.config.steps + 1)[None, None]
    for name, stack in output.stacks.items():
        tallies[f"depths/{name}"] = (stack.depth[..., None] == steps).sum((0, 1), dtype=float)
        for router, usage in stack.usage.items():
            tallies[f"load/{name}/{router}"] = usage.load.sum(0)
    return tallies
