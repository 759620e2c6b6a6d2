"""The sizes of the kernels' blocks, and what they need to know of the device."""

from typing import NamedTuple

import jax

MIN_PRODUCT_SIDE = 16  # Tensor cores take no shorter side.
# The shared memory that one program may take, by compute capability. The rest have 99 KiB.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


class Blocks(NamedTuple):
    """One program makes `rows` by `columns` of a product, `depth` terms of the sum at a time."""

    rows: int = 128
    columns: int = 128
    depth: int = 64  # In two-byte numbers.
    warps: int = 4
    stages: int = 3
    registers: int | None = None  # A limit for each thread lets more programs share a core.

    def stages_within(self, shared_bytes: int) -> int:
        """Each stage holds a block of both factors."""
        return min(self.stages, shared_bytes // (2 * self.depth * (self.rows + self.columns)))


class Tuning(NamedTuple):
    """The defaults were chosen by the registers that they spill, and not timed on a device."""

    product: Blocks = Blocks()
    activation: Blocks = Blocks(warps=8, registers=128)  # A product with an activation after it.
    activation_gradient: Blocks = Blocks(rows=64, registers=168)
    weight_gradient: Blocks = Blocks()
    # Queries by keys.
    attention: Blocks = Blocks(rows=128, columns=64, warps=4)
    query_gradient: Blocks = Blocks(rows=128, columns=64, warps=8)
    key_gradient: Blocks = Blocks(rows=64, columns=64, warps=4)
    short_attention: Blocks = Blocks(rows=64, columns=64, stages=1)  # All keys in one block.
    short_gradient: Blocks = Blocks(rows=64, columns=64, stages=1)
    row_elements: int = 2048  # Of the widest array, in a block of a row function.
    sorted_at_once: int = 4096
    cores: int = 132
    capability: int = 90
    interpret: bool = False

    @property
    def shared_bytes(self) -> int:
        return 1024 * _SHARED_KIB.get(self.capability, 99)


def tuning_for(device: jax.Device) -> Tuning:
    if device.platform == "cpu":
        return Tuning(cores=2, interpret=True)
    capability = int(device.compute_capability.replace(".", ""))
    return Tuning(cores=device.core_count, capability=capability)


def power_of_two(size: int) -> int:
    """The first that is not below `size`. Every axis of a Triton block is one."""
    return 1 << max(size - 1, 0).bit_length()


def fit(block: int, size: int) -> int:
    """The side of a product's block: no larger than it need be."""
    return max(MIN_PRODUCT_SIDE, min(block, power_of_two(size)))


def ceil_div(size: int, by: int) -> int:
    return -(-size // by)
