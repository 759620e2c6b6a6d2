"""Running one function on batches of a few shapes, and timing it without its compilation."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from sut.model import PADDING
from sut.model.weights import Weights


class Programs:
    """Compiles `function(weights, threshold, *ids)` once for each shape of `ids`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = jax.jit(function)
        self._compiled: dict[tuple[tuple[int, ...], ...], jax.stages.Compiled] = {}

    def __call__(
        self, weights: Weights, threshold: float, *ids: Int[np.ndarray, "batch _"]
    ) -> tuple[Any, float]:
        """The results as NumPy arrays, and the seconds that they took."""
        fixed, shapes = (weights, np.float32(threshold)), tuple(x.shape for x in ids)
        if shapes not in self._compiled:
            program = self._compiled[shapes] = self._function.lower(*fixed, *ids).compile()
            # The first call sets up its kernels. Padding alone makes that call short.
            jax.block_until_ready(program(*fixed, *(np.full_like(x, PADDING) for x in ids)))
        start = time.perf_counter()
        results = jax.device_get(self._compiled[shapes](*fixed, *ids))
        return results, time.perf_counter() - start
