"""Tracing the few updates that `train.profile_after` and `train.profile_updates` name."""

from pathlib import Path

import jax

from sut.config import TrainConfig


class Profiler:
    """A host with no `folder` records nothing, but pauses with the one that does."""

    def __init__(self, config: TrainConfig, folder: Path | None) -> None:
        first = config.profile_after
        self.window = range(0) if first is None else range(first, first + config.profile_updates)
        self.folder = folder
        self.tracing = False

    def must_switch(self, done: int) -> bool:
        """Whether tracing starts or stops after this many updates."""
        return (done in self.window) != self.tracing

    def switch(self) -> None:
        if self.folder and self.tracing:
            jax.profiler.stop_trace()
        elif self.folder:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Python's calls would drown the device's work.
            jax.profiler.start_trace(self.folder, profiler_options=options)
        self.tracing = not self.tracing

    def close(self) -> None:
        if self.tracing:
            self.switch()
