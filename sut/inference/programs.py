"""Running one function on batches of a few shapes, and timing it without its compilation."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from sut.data.batching import inference_batches
from sut.data.examples import Indices, Sequences
from sut.doctor.fallback import compiled
from sut.model import PADDING
from sut.model.weights import Weights
from sut.parallel import Partitioner
from sut.parallel.partitioner import EVERYWHERE, ROWS


class Batched(NamedTuple):
    members: Indices
    results: Any  # With a row for each member.
    seconds: float


class Programs:
    """Compiles `function(weights, threshold, *ids)` once for each shape of `ids`.

    Each device runs it on its own rows, so every result must have rows on its first axis. All
    that fit within `padded_length` are padded to it, which spends running time to save compiling.
    """

    def __init__(
        self, function: Callable[..., Any], partitioner: Partitioner, padded_length: int = 0
    ) -> None:
        def sharded(weights: Weights, threshold: Float[Array, ""], *ids: Array) -> Any:
            inputs = (EVERYWHERE, *[ROWS] * len(ids))
            run = partitioner.on_each_device(function, weights, inputs=inputs, results=ROWS)
            return run(weights, threshold, *ids)

        self._partitioner, self._padded_length = partitioner, padded_length
        self._function = jax.jit(sharded, out_shardings=partitioner.everywhere)
        self._compiled: dict[tuple[tuple[int, ...], ...], jax.stages.Compiled] = {}

    def in_batches(
        self,
        weights: Weights,
        threshold: float,
        tokens_per_device: int,
        source: Sequences,
        target: Sequences | None = None,
        target_length: Callable[[int], int] = lambda length: length,
    ) -> Iterator[Batched]:
        """Sequences of like length go together. Each batch is run when it is asked for."""
        lengths = source.lengths if target is None else np.maximum(source.lengths, target.lengths)
        tokens = tokens_per_device * self._partitioner.mesh.size
        for members, rows, length in inference_batches(lengths, tokens, 0, self._padded_length):
            ids = [source.select(members).padded(rows, length)]
            if target is not None:
                ids.append(target.select(members).padded(rows, target_length(length)))
            results, seconds = self(weights, threshold, *ids)
            yield Batched(members, jax.tree.map(itemgetter(slice(len(members))), results), seconds)

    def __call__(
        self, weights: Weights, threshold: float, *ids: Int[np.ndarray, "batch _"]
    ) -> tuple[Any, float]:
        """The results as NumPy arrays, and the seconds that they took."""
        rows, shapes = len(ids[0]), tuple(x.shape for x in ids)
        spare = ((0, -rows % self._partitioner.mesh.size), (0, 0))
        padded = [np.pad(x, spare, constant_values=PADDING) for x in ids]
        fixed = (weights, np.float32(threshold))
        if shapes not in self._compiled:
            build = partial(self._compile, fixed, padded)
            self._compiled[shapes] = compiled(build, self._partitioner.kernels_name)
        placed = jax.block_until_ready([self._partitioner.put_rows(x) for x in padded])
        start = time.perf_counter()
        results = jax.device_get(self._compiled[shapes](*fixed, *placed))
        seconds = time.perf_counter() - start
        return jax.tree.map(lambda x: x[:rows], results), seconds

    def _compile(self, fixed: tuple[Any, ...], ids: list[np.ndarray]) -> jax.stages.Compiled:
        blank = [self._partitioner.put_rows(np.full_like(x, PADDING)) for x in ids]
        program = self._function.lower(*fixed, *blank).compile()
        # The first call sets up its kernels. Padding alone makes that call short.
        jax.block_until_ready(program(*fixed, *blank))
        return program
