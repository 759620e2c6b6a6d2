"""Checking the chosen back end on the device at hand, before its results are trusted."""

import platform
from importlib.metadata import version
from typing import Any

import jax

from sut import __version__
from sut.config import ModelConfig
from sut.doctor.comparing import examine
from sut.doctor.fallback import on_accelerator
from sut.kernels import EXTRA_PACKAGES, resolve_kernels, select_kernels

PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")


def diagnose(config: ModelConfig) -> dict[str, Any]:
    """What `sut doctor` reports. Dropout is always on, so that its masks are compared too."""
    kernels = resolve_kernels(config.kernels, jax.local_devices()[0])
    config = config.model_copy(update={"dropout": config.dropout or 0.1})
    findings = examine(config, select_kernels(kernels))
    packages = PACKAGES + EXTRA_PACKAGES.get(kernels, ())
    versions = {"sut": __version__, "python": platform.python_version()}
    return {
        "versions": versions | {package: version(package) for package in packages},
        "devices": [device.device_kind for device in jax.local_devices()],
        "kernels": kernels,
        "dtype": config.dtype,
        "checks": [finding._asdict() for finding in findings],
        "passed": not any(finding.problem for finding in findings),
    }


def usual_preset() -> str:
    """The paper's sizes and type on an accelerator. The reference would be slow on a CPU."""
    return "wmt14-base" if on_accelerator() else "logic-paper"
