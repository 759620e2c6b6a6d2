"""Devices to compile for, in place of hardware that is not here."""

import math
import os
import re
from importlib.util import find_spec

import jax
from jax.experimental import topologies

from sut.errors import UserError, quote

MAX_CPU_DEVICES = 512
MEMORY_BYTES = {
    "TPU v4": 32 * 2**30,
    "TPU v5 lite": 16 * 2**30,
    "TPU v5": 95 * 2**30,
    "TPU v6 lite": 32 * 2**30,
}
# These generations are named by their chips, which form a flat grid.
_GRIDS = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}


def cpu_devices(count: int) -> list[jax.Device]:
    """JAX makes its devices once, so nothing may have used one before this."""
    if count > MAX_CPU_DEVICES:
        raise UserError(f"--devices {count} is too many. The most is {MAX_CPU_DEVICES}.")
    jax.config.update("jax_platforms", "cpu")
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError as error:
        if jax.device_count("cpu") < count:
            raise UserError(f"JAX has already started with under {count} CPU devices.") from error
    return jax.devices("cpu")[:count]


def tpu_devices(name: str) -> list[jax.Device]:
    """`v5e-32` and the like, or any generation with its grid of chips, as `v5p:2x4x4`."""
    generation, grid = _parse(name)
    if find_spec("libtpu") is None:
        raise UserError("--topology needs the TPU compiler. Install sut with its `tpu` extra.")
    jax.config.update("jax_platforms", "cpu")
    # Without these, libtpu asks a cloud metadata server what machine it is on.
    os.environ |= {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # It opens no chip, so it need not be the only one.
    }
    chips = math.prod(map(int, grid.split("x")))
    options = {"chips_per_host_bounds": (1, 1, 1)} if chips == 1 else {}
    try:
        return topologies.get_topology_desc(f"{generation}:{grid}", "tpu", **options).devices
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"the TPU compiler does not know {quote(name)} ({cause}).") from error


def _parse(name: str) -> tuple[str, str]:
    named = re.fullmatch(r"(v5e|v6e)-([0-9]{1,3})", name.lower().replace("v5litepod", "v5e"))
    if named and int(named[2]) in _GRIDS:
        return named[1], _GRIDS[int(named[2])]
    if spelled := re.fullmatch(r"(\w+):([1-9][0-9]?(?:x[1-9][0-9]?){1,2})", name.lower()):
        return spelled[1], spelled[2]
    raise UserError(
        f"{quote(name)} is not a topology. Give v5e-N or v6e-N, with N one of "
        f"{', '.join(map(str, _GRIDS))}, or a generation and its grid of chips, as v5p:2x4x4. "
        "For GPUs, give a100, l40s, h100, h200 or b200, or h100-8 for eight."
    )
