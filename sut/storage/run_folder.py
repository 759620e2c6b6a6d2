"""The layout of a run folder, and its lock."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
from filelock import Timeout

from sut.config import EvalConfig
from sut.errors import UserError
from sut.model.weights import Weights
from sut.parallel import hosts
from sut.storage.checkpoints import Checkpoints, MissingCheckpointError
from sut.storage.folder import ModelFolder
from sut.system.files import RUN_MARKER, Location, replace_file
from sut.system.locks import locked

_MAX_LOOKS = 20


@jax.jit
def _mean(weights: list[Weights]) -> Weights:
    """State of another type, such as a counter, has no mean. It is the last checkpoint's."""
    return jax.tree.map(
        lambda *x: sum(x) / len(x) if jnp.issubdtype(x[0].dtype, jnp.floating) else x[-1], *weights
    )


class RunFolder(ModelFolder):
    MARKER = RUN_MARKER

    def __init__(self, path: Location) -> None:
        super().__init__(path)
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = Checkpoints(
            (self._mirror.remote if self._mirror else self.path) / "checkpoints"
        )
        self.tensorboard = self.path / "tensorboard"
        self.profile = self.path / "profile"
        self._lock = self.path / ".lock"

    @property
    def contents(self) -> list[Path]:
        return [*super().contents, self.metrics, self.checkpoints.folder, self.tensorboard]

    def read_weights(self, shapes: Weights, config: EvalConfig) -> tuple[Weights, list[int]]:
        """A trainer may be at work here, and replace a checkpoint while it is being read."""
        updates = self._chosen_updates(config)
        while True:
            try:
                loaded = [self.checkpoints.load(n, weights=shapes)["weights"] for n in updates]
                return _mean(loaded) if len(loaded) > 1 else loaded[0], updates
            except MissingCheckpointError:
                tried, updates = updates, self._chosen_updates(config)
                if updates == tried:
                    raise

    def _chosen_updates(self, config: EvalConfig) -> list[int]:
        for _ in range(_MAX_LOOKS):  # Hosts must all have looked between the same two saves.
            progress = self.checkpoints.latest()
            if hosts.all_agree(progress and progress.update):
                break
        else:
            raise UserError(f"the hosts see different runs in {self.location}. Use a shared disk.")
        if progress is None:
            raise UserError(
                f"{self.location} has no checkpoint yet. Let `sut train` run for longer."
            )
        best = progress.best_updates[: config.average] if config.checkpoint == "best" else []
        return sorted(best) or [progress.update]

    def warmup_delay(self) -> float:
        """Of a run that was extended, and so warmed up again."""
        delay = self._read_marker("warmup_delay", warmup_delay=0)
        if not isinstance(delay, int | float):
            raise UserError(f"{self.marker} is damaged. Restore it from a copy.")
        return delay

    def copy_to(self, other: "RunFolder", updates: set[int]) -> None:
        """With only these checkpoints. The marker comes last, so a copy that has one is whole."""
        for update in updates.intersection(self.checkpoints.updates()):
            self.checkpoints.copy_to(other.checkpoints, update)
        if self.tensorboard.is_dir():
            shutil.copytree(self.tensorboard, other.tensorboard, dirs_exist_ok=True)
        stored = self.trained_config().data.part("task").stored_files
        for path in reversed([*self.contents, *(self.path / name for name in stored)]):
            if path not in (self.checkpoints.folder, self.tensorboard) and path.exists():
                replace_file(other.path / path.name, path.read_bytes())
        other.upload()

    @contextmanager
    def claim(self, task_files: Sequence[str] = ()) -> Iterator[None]:
        """Be the only trainer here, unless it is remote. Any end frees the lock."""
        held = ExitStack()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._refuse_other_files(task_files)
            held.enter_context(locked(self._lock, wait=False))
        except Timeout as error:
            raise UserError(
                f"another trainer is using {self.location}. Stop it, or choose another --out."
            ) from error
        except OSError as error:
            raise UserError(
                f"cannot write to {self.location}: {error.strerror}. Choose another --out."
            ) from error
        with held:
            yield

    def _refuse_other_files(self, task_files: Sequence[str]) -> None:
        if self.marker.exists():
            return
        for ours in [*self.contents, *(self.path / name for name in task_files)]:
            if ours.exists():
                raise UserError(
                    f"{self.location} is not a run, and training would overwrite its {ours.name}. "
                    "Choose another --out."
                )
