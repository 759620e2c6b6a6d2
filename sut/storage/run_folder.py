"""The layout of a run folder, and its lock."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from filelock import FileLock, Timeout

from sut.config import EvalConfig
from sut.data.vocabulary import FILE_NAME as VOCABULARY
from sut.errors import UserError
from sut.model.weights import Weights
from sut.storage.checkpoints import Checkpoints
from sut.storage.folder import ModelFolder
from sut.tasks.synthetic.prefixes import FILE_NAME as AUTOMATON


@jax.jit
def _mean(weights: list[Weights]) -> Weights:
    return jax.tree.map(lambda *x: sum(x) / len(x), *weights)


class RunFolder(ModelFolder):
    MARKER = "run.json"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.path / "profile"
        self._lock = self.path / ".lock"

    def read_weights(self, shapes: Weights, config: EvalConfig) -> tuple[Weights, list[int]]:
        progress = self.checkpoints.latest()
        if progress is None:
            raise UserError(f"{self.path} has no checkpoint yet. Let `sut train` run for longer.")
        best = progress.best_updates[: config.average] if config.checkpoint == "best" else []
        updates = sorted(best) or [progress.update]
        loaded = [self.checkpoints.load(update, weights=shapes)["weights"] for update in updates]
        return _mean(loaded) if len(loaded) > 1 else loaded[0], updates

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Be the only trainer here. The system frees the lock however the process ends."""
        lock = FileLock(self._lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._refuse_other_files()
            lock.acquire()
        except Timeout as error:
            raise UserError(
                f"another trainer is using {self.path}. Stop it, or choose another --out."
            ) from error
        except OSError as error:
            raise UserError(
                f"cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def _refuse_other_files(self) -> None:
        if self.marker.exists():
            return
        kept = (self.config, self.metrics, self.checkpoints.folder, self.tensorboard)
        for ours in (*kept, self.path / VOCABULARY, self.path / AUTOMATON):
            if ours.exists():
                raise UserError(
                    f"{self.path} is not a run, and training would overwrite its {ours.name}. "
                    "Choose another --out."
                )
