"""The size and cost of a config, from shapes alone."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from sut.config import Config, MeshConfig
from sut.model.cost import components, without_halting
from sut.model.extra_loss import Scalar
from sut.model.transformer import Ids
from sut.model.weights import Weights, parameters_of, weights_of
from sut.parallel import Partitioner
from sut.training.fine_tuning import starting_task
from sut.training.step import TrainStep

DEFAULT_LENGTH = 10


def row_lengths(config: Config, source: int | None, target: int | None) -> tuple[int, int]:
    """With defaults for those not given. Running text is a start token, and then a block."""
    block = config.data.block_size
    return source or (1 if block else DEFAULT_LENGTH), target or block or DEFAULT_LENGTH


def footprint(config: Config, source_length: int, target_length: int) -> dict[str, Any]:
    """MACs are for one pair with every token live, and memory for training on one device."""
    one_device = Partitioner(config.model_copy(update={"mesh": MeshConfig()}), jax.devices()[:1])
    task = starting_task(config)
    step = TrainStep(config, task.symbols, one_device, task.losses())
    state = step.state_shapes()
    parts: dict[str, int] = {}
    for name, weight in parameters_of(step.model).items():
        part = name.partition(".")[0]
        parts[part] = parts.get(part, 0) + weight.size

    layout = config.model.layout
    targets = {"classifier": 1, "tagger": source_length}.get(layout, target_length)
    lengths = {"encoder": source_length, "decoder": targets}
    if layout == "decoder":
        lengths["decoder"] += source_length - 1
    lengths = {name: lengths[name] for name in config.model.stacks}
    depths = without_halting(config.model, {s: np.ones((1, n), int) for s, n in lengths.items()})
    depths = {name: x.astype(float) for name, x in depths.items()}  # Integers could overflow.

    at_once = -(-config.train.batch_tokens // step.microbatches)
    rows = max(1, at_once // max(source_length, targets))
    batch = [jax.ShapeDtypeStruct((rows, n), np.int32) for n in (source_length, targets)]

    def loss(weights: Weights, source: Ids, target: Ids) -> Scalar:
        batch: Any = (source, target)
        return step.objective(step.forward(weights, batch, jax.random.key(0))[0], 0)[0]

    def pull_back(weights: Weights, source: Ids, target: Ids) -> PyTree:
        return jax.vjp(lambda x: loss(weights | x, source, target), step.trained(weights))[1]

    kept_for_gradient = jax.eval_shape(pull_back, weights_of(step.model), *batch)
    memory = {
        "weights": _bytes(state.weights),
        "gradients": _bytes(step.trained(state.weights)),
        "optimizer": _bytes(state.optimizer),
        **({"average": _bytes(state.average)} if state.average else {}),
        "activations": _bytes(kept_for_gradient),
    }
    return {
        "parameters": sum(parts.values()),
        "parameters_by_part": parts,
        "macs": int(sum(components(config.model, step.model.symbols, depths).values())),
        "lengths": lengths,
        "memory_bytes": {**memory, "total": sum(memory.values())},
    }


def _bytes(shapes: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
