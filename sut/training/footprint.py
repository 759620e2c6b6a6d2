"""The size and cost of a config, from shapes alone."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from sut.config import Config
from sut.data.batching import Batch
from sut.inference.cost import count_macs
from sut.tasks import make_task
from sut.training.update import Updater


def footprint(config: Config, source_length: int, target_length: int) -> dict[str, Any]:
    """MACs are for one pair with every token live, and memory for a training batch of those."""
    updater = Updater(config, make_task(config).symbols)
    state = updater.state_shapes()
    parts: dict[str, int] = {}
    for name, weight in state.weights.items():
        part = name.partition(".")[0]
        parts[part] = parts.get(part, 0) + weight.size

    lengths = {"encoder": source_length, "decoder": target_length}
    if config.model.layout == "classifier":
        del lengths["decoder"]
    depths = {name: np.full((1, length), config.model.steps) for name, length in lengths.items()}

    rows = max(1, config.train.batch_tokens // max(lengths.values()))
    batch = [
        jax.ShapeDtypeStruct((rows, n), np.int32)
        for n in (source_length, lengths.get("decoder", 1))
    ]
    kept_for_gradient = jax.eval_shape(
        lambda weights, batch: jax.vjp(lambda w: updater.loss(w, Batch(*batch), 0)[0], weights)[1],
        state.weights,
        batch,
    )
    memory = {
        "weights": _bytes(state.weights),
        "gradients": _bytes(state.weights),
        "optimizer": _bytes(state.optimizer),
        "activations": _bytes(kept_for_gradient),
    }
    return {
        "parameters": sum(parts.values()),
        "parameters_by_part": parts,
        "macs": count_macs(config.model, updater.model.symbols, depths),
        "lengths": lengths,
        "memory_bytes": {**memory, "total": sum(memory.values())},
    }


def _bytes(shapes: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
