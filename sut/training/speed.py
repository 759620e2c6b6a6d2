"""How fast training goes, in tokens and as a share of what the devices can do."""

import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import jax
import numpy as np

from sut.parallel import Partitioner

FLOPS_PER_MAC = 6  # Two in the forward pass and four in the backward. Recomputation earns nothing.
# The makers' figures for dense bfloat16 products, in TFLOP/s, by the start of JAX's device kind.
# The first match counts.
_PEAKS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
    "NVIDIA A100": 312,
    "NVIDIA L40S": 362,
    "NVIDIA B200": 2250,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H200": 989,
}


class Speedometer:
    """The mean since `restart`, without the pauses."""

    def __init__(self, partitioner: Partitioner) -> None:
        # Virtual CPU devices share the cores of their host.
        units = (
            jax.process_count() if partitioner.device.platform == "cpu" else partitioner.mesh.size
        )
        self.peak_flops = units * peak_flops(jax.local_devices()[0])
        self.restart()

    def restart(self) -> None:
        self.since, self.updates = time.perf_counter(), 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.since += time.perf_counter() - start

    def read(self, tokens: float, macs: float) -> dict[str, float]:
        """For updates that each have this many tokens and MACs."""
        seconds = (time.perf_counter() - self.since) / max(self.updates, 1)
        flops = FLOPS_PER_MAC * macs / seconds
        return {
            "seconds_per_update": seconds,
            "tokens_per_second": tokens / seconds,
            "model_flops_per_second": flops,
            "model_flop_utilisation": flops / self.peak_flops,
        }


def published_peak(device_kind: str) -> float | None:
    """In FLOP/s. A MIG instance bears the name of its card, but is only a part of it."""
    for kind, teraflops in _PEAKS.items():
        if device_kind.startswith(kind) and "MIG" not in device_kind:
            return 1e12 * teraflops
    return None


@cache
def peak_flops(device: jax.Device) -> float:
    """Any other device is held to its own speed on one large product."""
    if peak := published_peak(device.device_kind):
        return peak
    size, dtype = (1024, "float32") if device.platform == "cpu" else (8192, "bfloat16")
    x, square = jax.device_put(np.ones((size, size), dtype), device), jax.jit(lambda x: x @ x)
    return 2 * size**3 / min(timeit.repeat(lambda: square(x).block_until_ready(), number=1))
