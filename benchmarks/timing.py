"""Timing several programs side by side."""

import os
import platform
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import numpy as np

SHORTEST_SAMPLE_SECONDS = 0.02


class Case(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def time_cases(cases: Mapping[str, Case], repeats: int) -> dict[str, dict[str, float]]:
    """Each round runs every case once, so that a busy machine slows them all alike."""
    programs, results, calls = {}, {}, {}
    for name, (function, arguments) in cases.items():
        start = time.perf_counter()
        programs[name] = program = jax.jit(function).lower(*arguments).compile()
        results[name] = {"compile_seconds": time.perf_counter() - start}
        _seconds_per_call(program, arguments, 1)
        # An accelerator's short programs are run in bursts, to time it and not the wait for it.
        calls[name] = max(
            1, int(SHORTEST_SAMPLE_SECONDS / _seconds_per_call(program, arguments, 1))
        )
    rounds = [
        [
            _seconds_per_call(programs[name], case.arguments, calls[name])
            for name, case in cases.items()
        ]
        for _ in range(repeats)
    ]
    for name, quartiles in zip(
        cases, 1e3 * np.percentile(rounds, [25, 50, 75], axis=0).T, strict=True
    ):
        results[name] |= dict(zip(("q1_ms", "median_ms", "q3_ms"), quartiles.tolist(), strict=True))
    return results


def _seconds_per_call(
    program: jax.stages.Compiled, arguments: tuple[Any, ...], calls: int
) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = program(*arguments)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def environment() -> dict[str, Any]:
    return {
        "versions": {
            "python": platform.python_version(),
            **{p: version(p) for p in ("jax", "jaxlib", "flax")},
        },
        "hardware": {
            "device": jax.devices()[0].device_kind,
            "machine": platform.machine(),
            "cores": os.cpu_count(),
        },
    }
