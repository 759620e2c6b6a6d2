"""Arranging devices along the axes `data`, `fsdp` and `expert`."""

import math
from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from sut.config import Config
from sut.errors import UserError

AXES = ("data", "fsdp", "expert")  # The last has the most traffic, and gets the nearest devices.


def make_mesh(config: Config, devices: Sequence[jax.Device]) -> Mesh:
    shape = mesh_shape(config, len(devices))
    size = math.prod(shape)
    if size < len(devices) and (jax.process_count() > 1 or devices[0].platform == "tpu"):
        raise UserError(
            f"the mesh takes {size} of the {len(devices)} devices, and here it must take them all. "
            f"Set mesh.data to {len(devices) * shape[0] // size}, or leave it unset."
        )
    grid = mesh_utils.create_device_mesh(shape, devices[:size], allow_split_physical_axes=True)
    return Mesh(grid, AXES)


def mesh_shape(config: Config, devices: int) -> tuple[int, int, int]:
    """Refuses sizes that do not divide the devices or the experts, and names those that do."""
    mesh, layers = config.mesh, (config.model.attention, config.model.feed_forward)
    banks = sorted({layer.experts for layer in layers if layer.experts > 1}) or [1]
    if (shares := math.gcd(devices, *banks)) % mesh.expert:
        raise UserError(
            f"mesh.expert={mesh.expert} must divide both the devices ({devices}) and the experts "
            f"({' and '.join(map(str, banks))}). {_choices(shares)}"
        )
    if (left := devices // mesh.expert) % mesh.fsdp:
        raise UserError(
            f"mesh.fsdp={mesh.fsdp} times mesh.expert={mesh.expert} must divide the devices "
            f"({devices}). {_choices(left, 'mesh.fsdp')}"
        )
    left //= mesh.fsdp
    if left % (mesh.data or left):
        raise UserError(
            f"mesh.data={mesh.data} times mesh.fsdp={mesh.fsdp} times mesh.expert={mesh.expert} "
            f"must divide the devices ({devices}). {_choices(left, 'mesh.data')}"
        )
    return mesh.data or left, mesh.fsdp, mesh.expert


def _choices(number: int, key: str = "mesh.expert") -> str:
    sizes = [str(size) for size in range(1, number + 1) if number % size == 0]
    return f"Sizes of {key} that work: {', '.join(sizes)}."
