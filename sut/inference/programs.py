"""Running one function on batches of a few shapes, and timing it without its compilation."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from sut.model import PADDING
from sut.model.weights import Weights
from sut.parallel import Layout
from sut.parallel.layout import EVERYWHERE, ROWS


class Programs:
    """Compiles `function(weights, threshold, *ids)` once for each shape of `ids`.

    Each device runs it on its own rows, so every result must have rows on its first axis.
    """

    def __init__(self, function: Callable[..., Any], layout: Layout) -> None:
        def sharded(weights: Weights, threshold: Float[Array, ""], *ids: Array) -> Any:
            inputs = (EVERYWHERE, *[ROWS] * len(ids))
            run = layout.on_each_device(function, weights, inputs=inputs, results=ROWS)
            return run(weights, threshold, *ids)

        self._layout = layout
        self._function = jax.jit(sharded, out_shardings=layout.everywhere)
        self._compiled: dict[tuple[tuple[int, ...], ...], jax.stages.Compiled] = {}

    def __call__(
        self, weights: Weights, threshold: float, *ids: Int[np.ndarray, "batch _"]
    ) -> tuple[Any, float]:
        """The results as NumPy arrays, and the seconds that they took."""
        rows, shapes = len(ids[0]), tuple(x.shape for x in ids)
        spare = ((0, -rows % self._layout.mesh.size), (0, 0))
        padded = [np.pad(x, spare, constant_values=PADDING) for x in ids]
        fixed = (weights, np.float32(threshold))
        if shapes not in self._compiled:
            blank = [self._layout.put_rows(np.full_like(x, PADDING)) for x in padded]
            program = self._compiled[shapes] = self._function.lower(*fixed, *blank).compile()
            # The first call sets up its kernels. Padding alone makes that call short.
            jax.block_until_ready(program(*fixed, *blank))
        placed = jax.block_until_ready([self._layout.put_rows(x) for x in padded])
        start = time.perf_counter()
        results = jax.device_get(self._compiled[shapes](*fixed, *placed))
        seconds = time.perf_counter() - start
        return jax.tree.map(lambda x: x[:rows], results), seconds
