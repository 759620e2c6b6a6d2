"""Refusing a model that cannot fit, before the system kills the process without a word."""

import math

import jax
from jaxtyping import PyTree

from sut.errors import ResourceError
from sut.system.printable import si_count
from sut.training.step import TrainStep


def require_memory(step: TrainStep) -> None:
    """Counts only what surely lives at once: weights, gradients and the optimiser's state."""
    state, partitioner = step.state_shapes(), step.partitioner
    needed = _bytes_on_a_device((state, step.trained(state.weights)))
    device, available = partitioner.device, partitioner.memory
    if needed > available:
        raise ResourceError(
            f"out of memory: the weights, their gradients and the optimiser need "
            f"{si_count(needed)}B, and the {device.device_kind} has {si_count(available)}B. Lower "
            "model.width or the number of experts, or split the model with mesh.fsdp."
        )


def _bytes_on_a_device(shapes: PyTree) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
