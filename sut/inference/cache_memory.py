"""How many sequences' KV caches fit in memory, known before any is made."""

import math

import jax
import jax.numpy as jnp

from sut.config import DecodeConfig
from sut.config.limits import MAX_INT32
from sut.data.lengths import decoded_positions
from sut.errors import ResourceError
from sut.model import Transformer
from sut.model.packing import Packed
from sut.model.weights import count_parameters
from sut.parallel import Partitioner
from sut.system.printable import si_count


def slots_that_fit(
    model: Transformer,
    packed: Packed,
    decode: DecodeConfig,
    length: int,
    wanted: int,
    partitioner: Partitioner,
) -> int:
    """On one device, for sources of this length. Several take at most half of what is free."""
    config, itemsize = model.config, jnp.dtype(model.config.dtype).itemsize
    positions = decoded_positions(config, decode, length)
    entries = config.layers * (
        decode.hypotheses * positions + length * ("encoder" in config.stacks)
    )
    entry = 2 * math.prod(config.attention.kv_shape) * itemsize
    weights = 4 * count_parameters(model) // partitioner.mesh.shape["expert"]
    weights += sum(x.nbytes for x in jax.tree.leaves(packed)) // partitioner.mesh.size
    free = min(max(partitioner.memory - weights, 0), MAX_INT32 * entry)
    if entries * entry > free:
        limit = "length_ratio" if decode.max_new_tokens is None else "max_new_tokens"
        raise ResourceError(
            f"out of memory: the KV cache of one answer, at {positions:,} positions and a beam of "
            f"{decode.hypotheses}, needs {si_count(entries * entry)}B, and {si_count(free)}B is "
            f"left on the {partitioner.device.device_kind}. Lower decode.{limit} or decode.beam."
        )
    return max(1, min(wanted, int(free // (2 * entries * entry))))
