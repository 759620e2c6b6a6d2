"""Back ends that run the model's equations on live tokens and chosen experts only."""

from functools import partial
from importlib.util import find_spec

import jax

from sut.errors import UserError
from sut.kernels.grouped import ACCELERATOR_TILES, Grouped
from sut.kernels.interface import Experts, ExpertWeights, Kernels, Live, Pairs
from sut.kernels.native import Native, library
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

FASTEST = {"cpu": "native", "gpu": "gpu", "tpu": "megablox"}  # By platform. Each is sparse.
FALLBACK, REFERENCE = "tiled", "reference"
PLAIN_XLA = (FALLBACK, REFERENCE)  # These have no kernels of their own, and run anywhere.
NAMES = (*FASTEST.values(), *PLAIN_XLA)
EXTRA_PACKAGES = {"gpu": ("triton", "jax-triton")}  # By back end.
failed: set[str] = set()  # Back ends that did not work on this machine. `FALLBACK` stands in.


def resolve_kernels(name: str, device: jax.Device | None = None) -> str:
    """The back end that `name` means on `device`, or on this machine."""
    device = device or jax.devices()[0]
    if name == "auto":
        name = FASTEST.get(device.platform, FALLBACK)
        name = FALLBACK if why_unavailable(name, device) else name
    elif name not in NAMES:
        raise ValueError(f"no back end is called {name!r}: choose auto, {', '.join(NAMES)}")
    elif problem := why_unavailable(name, device):
        raise UserError(f"model.kernels={name} cannot run, because {problem}. Set it to auto.")
    return FALLBACK if name in failed else name


def select_kernels(name: str = "auto", device: jax.Device | None = None) -> Kernels:
    """A back end by its name. A CPU interprets `gpu` and `megablox`, slowly."""
    device = device or jax.devices()[0]
    on_cpu = device.platform == "cpu"
    match resolve_kernels(name, device):
        case "native":
            return Native
        case "tiled":
            return Tiled if on_cpu else partial(Tiled, sizes=ACCELERATOR_TILES)
        case "gpu":
            from sut.kernels.gpu import Fused  # It needs Triton, which is an extra.
            from sut.kernels.gpu.tuning import tuning_for

            return partial(Fused, tuning=tuning_for(device))
        case "megablox":
            from sut.kernels import tpu_attention, tpu_matmul

            return partial(
                Grouped,
                matmul=partial(tpu_matmul.grouped_matmul, interpret=on_cpu),
                attention=partial(tpu_attention.attend, interpret=on_cpu),
            )
    return Reference


def stand_in_for(name: str) -> str:
    """The back end to try when this one gives wrong numbers."""
    return REFERENCE if name == FALLBACK else FALLBACK


def why_not_fastest(name: str, device: jax.Device) -> str | None:
    """What to tell a user who is left with the fallback."""
    fastest = FASTEST.get(device.platform, FALLBACK)
    problem = why_unavailable(fastest, device) if name == FALLBACK else None
    return problem and f"the faster {fastest} ones are unavailable, because {problem}"


def why_unavailable(name: str, device: jax.Device) -> str | None:
    if name in PLAIN_XLA:
        return None
    if device.platform != "cpu" and name != FASTEST.get(device.platform):
        return f"it is not made for the {device.device_kind}"
    if name == "gpu" and device.platform != "cpu" and _capability(device) < 8:
        return f"Triton needs an NVIDIA GPU from Ampere on, and this is a {device.device_kind}"
    if name == "gpu" and not (find_spec("triton") and find_spec("jax_triton")):
        return "jax-triton is missing, which sut's `cuda` and `gpu-compiler` extras install"
    return library.why_unavailable() if name == "native" else None


def _capability(device: jax.Device) -> int:
    """The 9 of "9.0". Only NVIDIA's devices have one."""
    major = getattr(device, "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else 0
