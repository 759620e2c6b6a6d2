"""Back ends that run the model's equations on live tokens and chosen experts only."""

from functools import partial

import jax

from sut.errors import UserError
from sut.kernels.grouped import ACCELERATOR_TILES, Grouped
from sut.kernels.interface import Experts, ExpertWeights, Kernels, Live, Pairs
from sut.kernels.native import Native
from sut.kernels.native.library import why_unavailable
from sut.kernels.reference import Reference
from sut.kernels.tiled import Tiled

__all__ = [
    "ExpertWeights",
    "Experts",
    "Kernels",
    "Live",
    "Pairs",
    "resolve_kernels",
    "select_kernels",
]


def resolve_kernels(name: str, device: jax.Device | None = None) -> str:
    """The back end that `name` means on `device`, or on this machine."""
    device = device or jax.devices()[0]
    if name == "auto":
        return _best_for(device)
    if name == "native" and (problem := why_unavailable()):
        raise UserError(f"model.kernels=native cannot run, because {problem}. Set it to auto.")
    if name not in ("tiled", "reference", _best_for(device)) and device.platform != "cpu":
        raise UserError(f"model.kernels={name} cannot run on {device.device_kind}. Set it to auto.")
    return name


def select_kernels(name: str = "auto", device: jax.Device | None = None) -> Kernels:
    """A back end by its name. A CPU interprets those of accelerators, slowly."""
    on_cpu = (device or jax.devices()[0]).platform == "cpu"
    match resolve_kernels(name, device):
        case "reference":
            return Reference
        case "native":
            return Native
        case "tiled":
            return Tiled if on_cpu else partial(Tiled, sizes=ACCELERATOR_TILES)
        case "pallas":
            from sut.kernels import gpu_matmul  # Slow to import.

            return partial(Grouped, matmul=partial(gpu_matmul.grouped_matmul, interpret=on_cpu))
        case "megablox":
            from sut.kernels import tpu_matmul

            return partial(Grouped, matmul=partial(tpu_matmul.grouped_matmul, interpret=on_cpu))
    raise ValueError(
        f"no back end is called {name!r}: choose auto, native, tiled, pallas, megablox or reference"
    )


def _best_for(device: jax.Device) -> str:
    """Each of these is sparse."""
    if device.platform == "cpu":
        return "tiled" if why_unavailable() else "native"
    if device.platform == "tpu":
        return "megablox"
    # Only NVIDIA devices have a capability such as "9.0", and Triton needs 8.0 or more.
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return "pallas" if major.isdigit() and int(major) >= 8 else "tiled"
