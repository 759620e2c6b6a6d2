"""Back ends that run the model's equations on live tokens and chosen experts only."""

from functools import partial

import jax

from sut.kernels.grouped import ACCELERATOR_TILES, Grouped
from sut.kernels.interface import ExpertWeights, Kernels, Linear, Live
from sut.kernels.reference import Reference
from sut.kernels.tiled import Tiled

__all__ = ["ExpertWeights", "Kernels", "Linear", "Live", "resolve_kernels", "select_kernels"]


def resolve_kernels(name: str) -> str:
    """The back end that `name` means on this machine."""
    if name != "auto":
        return name
    # Only NVIDIA devices have a capability such as "9.0", and Triton needs 8.0 or more.
    capability = getattr(jax.devices()[0], "compute_capability", "")
    major = capability.partition(".")[0]
    return "pallas" if major.isdigit() and int(major) >= 8 else "tiled"


def select_kernels(name: str = "auto") -> Kernels:
    """The back end called `auto`, `tiled`, `pallas` or `reference`."""
    on_cpu = jax.default_backend() == "cpu"
    match resolve_kernels(name):
        case "reference":
            return Reference
        case "tiled":
            return Tiled if on_cpu else partial(Tiled, sizes=ACCELERATOR_TILES)
        case "pallas":
            from sut.kernels.gpu_matmul import Blocks, grouped_matmul  # Slow to import.

            return partial(Grouped, matmul=partial(grouped_matmul, blocks=Blocks(interpret=on_cpu)))
    raise ValueError(f"no back end is called {name!r}: choose auto, tiled, pallas or reference")
