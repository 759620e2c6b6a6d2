"""The stream of updates. The host prepares each while the devices work on the one before."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from sut.data.batching import Batch, TrainingBatches
from sut.doctor.fallback import compiled
from sut.training.metrics import Metrics
from sut.training.speed import Speedometer
from sut.training.step import TrainStep
from sut.training.train_state import TrainState

_MUST_BE_FINITE = ("loss", "gradient_norm", "weight_norm")
# Small batches are made in bursts of so many tokens. Python runs twice as fast with warm caches.
_TOKENS_PER_BURST = 2**14
Augment = Callable[[Batch, np.random.Generator], Batch]


class NotFiniteError(Exception):
    pass


class Prefetcher:
    def __init__(
        self, step: TrainStep, augment: Augment, batches: TrainingBatches, speed: Speedometer
    ) -> None:
        self.step, self.augment, self.batches, self.speed = step, augment, batches, speed
        self.signal = 0  # The one that all hosts have heard of.
        self._programs: dict[tuple[tuple[int, ...], ...], Callable[..., Any]] = {}
        self.announce: Callable[[str], None] = lambda _: None
        self._running: tuple[int, Metrics] | None = None
        self._ready: dict[int, Batch] = {}  # By the updates done before each.
        partitioner = step.partitioner
        self._signals = cache(
            lambda n: partitioner.put_rows(np.full(partitioner.mesh.size, n, np.int32))
        )

    def start(self, state: TrainState, done: int, signal: int) -> tuple[TrainState, Metrics]:
        """Queue an update, then wait for the one before it, so that the devices are never idle."""
        if done not in self._ready:
            train = self.step.config.train
            burst = range(
                done + 1, min(done + _TOKENS_PER_BURST // train.batch_tokens, train.updates)
            )
            self._ready = {number: self._batch(number) for number in (done, *burst)}
        batch = self._ready.pop(done)
        shapes = tuple(side.shape for side in batch)
        if shapes not in self._programs:
            self.wait()
            rows, length = max(shapes)  # A language model's source is only its start token.
            self.announce(f"compiling for batches of {rows} × {length} tokens")
            with self.speed.paused():
                build = partial(self.step.compile, shapes)
                self._programs[shapes] = compiled(build, self.step.partitioner.kernels_name)
        state, metrics = self._programs[shapes](state, batch, np.int32(done), self._signals(signal))
        self.wait()
        self._running = (done + 1, metrics)
        return state, metrics

    def wait(self) -> None:
        """Until the last update queued is done. Raises `NotFiniteError` if it diverged."""
        if self._running is None:
            return
        (update, metrics), self._running = self._running, None
        signal, *values = (
            np.asarray(metrics[name]).item() for name in ("signal", *_MUST_BE_FINITE)
        )
        self.signal = int(signal)
        self.speed.updates += 1
        for name, value in zip(_MUST_BE_FINITE, values, strict=True):
            require_finite(name.replace("_", " "), value, update)

    def _batch(self, done: int) -> Batch:
        partitioner, fitted = self.step.partitioner, self.step.fitted_rows
        batch = self.batches.share(done, lambda rows: partitioner.own_rows(fitted(rows))[:rows])
        # Empty rows come last, so that augmentation draws the same numbers on any mesh.
        batch = self.augment(batch, self.batches.augmentation_rng(done))
        return jax.tree.map(partitioner.put_rows, batch.padded_to(fitted(len(batch.source))))


def require_finite(name: str, value: float, update: int) -> None:
    if not math.isfinite(value):
        raise NotFiniteError(f"non-finite {name} ({value}) at update {update}")
