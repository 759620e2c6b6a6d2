"""The size and cost of a config, from shapes alone."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from sut.config import Config, MeshConfig
from sut.inference.cost import count_macs, without_halting
from sut.model.transformer import Ids
from sut.model.weights import Weights, weights_of, with_weights
from sut.parallel import Layout
from sut.tasks import make_task
from sut.training.losses import Scalar, total_loss
from sut.training.update import Updater


def footprint(config: Config, source_length: int, target_length: int) -> dict[str, Any]:
    """MACs are for one pair with every token live, and memory for training on one device."""
    one_device = Layout(config.model_copy(update={"mesh": MeshConfig()}), jax.devices()[:1])
    updater = Updater(config, make_task(config).symbols, one_device)
    state = updater.state_shapes()
    parts: dict[str, int] = {}
    for name, weight in state.weights.items():
        part = name.partition(".")[0]
        parts[part] = parts.get(part, 0) + weight.size

    layout = config.model.layout
    targets = {"classifier": 1, "tagger": source_length}.get(layout, target_length)
    lengths = {"encoder": source_length, "decoder": targets}
    if layout == "decoder":
        lengths["decoder"] += source_length - 1
    lengths = {name: lengths[name] for name in config.model.stacks}
    depths = without_halting(config.model, {s: np.ones((1, n), int) for s, n in lengths.items()})

    at_once = -(-config.train.batch_tokens // updater.microbatches)
    rows = max(1, at_once // max(source_length, targets))
    batch = [jax.ShapeDtypeStruct((rows, n), np.int32) for n in (source_length, targets)]

    def loss(weights: Weights, source: Ids, target: Ids) -> Scalar:
        output = with_weights(updater.model, weights)(source, target, key=jax.random.key(0))
        return total_loss(output, target, config.loss, 0, updater.hints(source))[0]

    kept_for_gradient = jax.eval_shape(
        lambda weights, batch: jax.vjp(lambda w: loss(w, *batch), weights)[1],
        weights_of(updater.model),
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
