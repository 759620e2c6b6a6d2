"""Refusing a model that cannot fit, before the system kills the process without a word."""

import math
import os

import jax
from jaxtyping import PyTree

from sut.errors import ResourceError
from sut.system.cgroups import memory_limit
from sut.system.printable import si_count
from sut.training.step import TrainStep


def require_memory(step: TrainStep) -> None:
    """Counts only what surely lives at once: weights, gradients and the optimiser's state."""
    state, partitioner = step.state_shapes(), step.partitioner
    needed = _bytes_on_a_device((state, step.trained(state.weights)))
    device = partitioner.mesh.local_devices[0]
    if device.platform == "cpu":  # Virtual devices share the memory of their host.
        needed, available = needed * len(partitioner.mesh.local_devices), _host_memory()
    else:
        available = (device.memory_stats() or {}).get("bytes_limit", math.inf)
    if needed > available:
        raise ResourceError(
            f"out of memory: the weights, their gradients and the optimiser need "
            f"{si_count(needed)}B, and the {device.device_kind} has {si_count(available)}B. Lower "
            "model.width or the number of experts, or split the model with mesh.fsdp."
        )


def _bytes_on_a_device(shapes: PyTree) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _host_memory() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(installed, memory_limit() or installed)
