"""GPUs to compile for without having one, described by their makers' figures."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

from sut.errors import UserError, quote

MAX_GPUS, GPUS_PER_HOST = 512, 8


class Gpu(NamedTuple):
    kind: str
    capability: tuple[int, int]
    cores: int
    memory_mib: int
    bytes_per_second: float
    shared_kib_per_core: int
    l2_mib: int
    gigahertz: float

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * 2**20


# The SXM parts, but for the L40S, which has none.
GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 81920, 2.04e12, 164, 40, 1.41),
    "l40s": Gpu("NVIDIA L40S", (8, 9), 142, 46068, 0.864e12, 100, 96, 2.52),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 81559, 3.35e12, 228, 50, 1.98),
    "h200": Gpu("NVIDIA H200", (9, 0), 132, 143771, 4.8e12, 228, 60, 1.98),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 183359, 7.7e12, 228, 126, 1.965),
}


def find_gpu(topology: str) -> tuple[Gpu, int] | None:
    """`h100` is one device and `h100-8` is eight. None if the name is no GPU's."""
    name, dash, count = topology.lower().partition("-")
    if name not in GPUS:
        return None
    devices = int(count) if re.fullmatch("[0-9]{1,3}", count) else int(not dash)
    if not 0 < devices <= MAX_GPUS or (devices > GPUS_PER_HOST and devices % GPUS_PER_HOST):
        raise UserError(
            f"{quote(topology)} is no set of GPUs. Give {name}, or {name}-N for N of them: up to "
            f"{GPUS_PER_HOST} on one host, or whole hosts up to {MAX_GPUS}."
        )
    return GPUS[name], devices


def gpu_devices(gpu: Gpu, count: int) -> list[jax.Device]:
    """XLA reads its flags once, so nothing may have used a device before this."""
    jax.config.update("jax_platforms", "cpu")
    # Nothing can be autotuned without a device. Where the user sets a flag, theirs comes last.
    ours = f"--xla_gpu_cuda_data_dir={_cuda_folder()} --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] = f"{ours} {os.environ.get('XLA_FLAGS', '')}"
    shape = f"1x{-(-count // GPUS_PER_HOST)}x{min(count, GPUS_PER_HOST)}"
    description = _description(gpu)
    return topologies.get_topology_desc(
        "", "cuda", target_config=description, topology=shape
    ).devices


def _cuda_folder() -> Path:
    nvidia = find_spec("nvidia")
    places = (nvidia and nvidia.submodule_search_locations) or ()
    found = [path.parents[1] for place in places for path in Path(place).glob("cu13/bin/ptxas")]
    if not found or not (find_spec("jax_cuda13_plugin") and find_spec("jax_triton")):
        raise UserError(
            "--topology needs the GPU compiler. Install sut with its `gpu-compiler` extra."
        )
    return found[0]


def _description(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    (major, minor), shared_bytes = gpu.capability, 1024 * gpu.shared_kib_per_core
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.kind}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          name: "{gpu.kind}"
          cuda_compute_capability {{
            major: {major} minor: {minor}
            feature_extension: {"ACCELERATED_FEATURES" if major >= 9 else "NONE"}
          }}
          core_count: {gpu.cores}
          fpus_per_core: {64 if gpu.capability == (8, 0) else 128}
          clock_rate_ghz: {gpu.gigahertz}
          device_memory_size: {gpu.memory_bytes}
          memory_bandwidth: {int(gpu.bytes_per_second)}
          l2_cache_size: {gpu.l2_mib * 2**20}
          shared_memory_per_core: {shared_bytes}
          shared_memory_per_block_optin: {shared_bytes - 1024}
          shared_memory_per_block: 49152
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {1536 if gpu.capability == (8, 9) else 2048}
          registers_per_block_limit: 65536
          registers_per_core_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
    """
