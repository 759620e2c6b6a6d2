"""Which device holds which part of each array."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree, Shaped

from sut.config import Config
from sut.kernels import Kernels, resolve_kernels, select_kernels, why_not_fastest
from sut.kernels.exchange import Exchange
from sut.model import VocabSpec
from sut.model.parameters import Axes
from sut.model.weights import Weights, abstract_model, axes_of
from sut.parallel.mesh import AXES, make_mesh
from sut.system.cgroups import memory_limit

# The mesh axis that splits each logical axis of a weight, and of its optimiser state. Any other
# axis stays whole, and so does one that cannot be split evenly.
MESH_AXES = {"experts": "expert", "inputs": "fsdp", "features": "fsdp"}
ROWS = PartitionSpec(AXES)  # Every device takes its own rows of a batch.
EVERYWHERE = PartitionSpec()


class Partitioner:
    """A mesh, with the back end for its devices. By default it takes all that JAX sees."""

    def __init__(self, config: Config, devices: Sequence[jax.Device] | None = None) -> None:
        self._model = config.model
        self.mesh = make_mesh(config, devices or jax.devices())
        self.device: jax.Device = self.mesh.devices.flat[0]
        resolve_kernels(config.model.kernels, self.device)  # Refuses one that cannot run here.
        self.rows = NamedSharding(self.mesh, ROWS)
        self.everywhere = NamedSharding(self.mesh, EVERYWHERE)

    @property
    def kernels_name(self) -> str:
        """Asked anew for each program, since a back end that fails gives way to plain XLA."""
        return resolve_kernels(self._model.kernels, self.device)

    @property
    def kernels(self) -> Kernels:
        kernels = select_kernels(self.kernels_name, self.device)
        is_split = self.mesh.shape["expert"] > 1
        return partial(Exchange, kernels=kernels, axis="expert") if is_split else kernels

    @cached_property
    def memory(self) -> float:
        """The bytes of each device. Virtual ones share the memory of their host."""
        devices = self.mesh.local_devices
        if self.device.platform != "cpu":
            return (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min(installed, memory_limit() or installed) // len(devices)

    def describe(self) -> str:
        text = f"{self.kernels_name} kernels on {self.mesh.size} × {self.device.device_kind}"
        axes = ", ".join(f"{name} {size}" for name, size in self.mesh.shape.items())
        text += f" ({axes})" * (self.mesh.size > 1)
        if reason := why_not_fastest(self.kernels_name, self.device):
            text += f"; {reason}"
        return text

    def specs(self, state: PyTree) -> Any:
        """For weights, or any tree that holds dictionaries like them."""

        def spec(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> PartitionSpec:
            name = str(getattr(path[-1], "key", ""))
            axes = [MESH_AXES.get(axis or "") for axis in self._logical_axes.get(name, ())]
            if len(axes) != x.ndim:
                return EVERYWHERE
            return PartitionSpec(*map(self._if_even, axes, x.shape))

        return jax.tree.map_with_path(spec, state)

    def shardings(self, state: PyTree) -> Any:
        return jax.tree.map(partial(NamedSharding, self.mesh), self.specs(state))

    def placed(self, shapes: PyTree) -> Any:
        """The shapes, each with its sharding."""
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            self.shardings(shapes),
        )

    def own_rows(self, rows: int) -> Shaped[np.ndarray, " rows"]:
        """Whether each row of a batch goes to a device of this host."""
        own = np.zeros(rows, bool)
        for index in self.rows.addressable_devices_indices_map((rows,)).values():
            own[index] = True
        return own

    def put_rows(self, x: Shaped[np.ndarray, "rows ..."]) -> Shaped[Array, "rows ..."]:
        """Only this host's rows are read."""
        return jax.make_array_from_callback(x.shape, self.rows, x.__getitem__)

    def on_each_device(
        self, function: Callable[..., Any], weights: Weights, *, inputs: PyTree, results: PyTree
    ) -> Callable[..., Any]:
        """`function(weights, ...)` on each device's own rows and experts, its weights gathered.

        `inputs` are the specs of its other arguments, and `results` those of what it returns.
        """
        specs = self.specs(weights)

        def gathering(weights: Weights, *rest: PyTree) -> Any:
            whole = dict(weights)
            for name, axis in _split_by_fsdp(specs):
                whole[name] = jax.lax.all_gather(weights[name], "fsdp", axis=axis, tiled=True)
            return function(whole, *rest)

        return jax.shard_map(
            gathering, mesh=self.mesh, in_specs=(specs, *inputs), out_specs=results, check_vma=False
        )

    @cached_property
    def _logical_axes(self) -> dict[str, Axes]:
        if self.mesh.shape["data"] == self.mesh.size:  # Nothing is split, so spare the tracing.
            return {}
        return axes_of(abstract_model(self._model, VocabSpec(size=2, separator=1)))

    def _if_even(self, axis: str | None, size: int) -> str | None:
        devices = self.mesh.shape[axis] if axis else 1
        return axis if devices > 1 and size % devices == 0 else None


def sum_gradients(gradients: Weights, specs: dict[str, PartitionSpec]) -> Weights:
    """Within `on_each_device`: add up all devices' gradients, and keep this one's shard."""
    shards = dict(gradients)
    for name, axis in _split_by_fsdp(specs):
        shards[name] = jax.lax.psum_scatter(
            shards[name], "fsdp", scatter_dimension=axis, tiled=True
        )
    # An expert's device has already seen the tokens of all the devices along that axis.
    return {
        name: jax.lax.psum(x, tuple(axis for axis in AXES if axis not in specs[name]))
        for name, x in shards.items()
    }


def _split_by_fsdp(specs: dict[str, PartitionSpec]) -> Iterator[tuple[str, int]]:
    return ((name, list(spec).index("fsdp")) for name, spec in specs.items() if "fsdp" in spec)
