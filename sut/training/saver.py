"""Saving checkpoints in the background, one at a time."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy

import jax
import jax.numpy as jnp

from sut.errors import ResourceError, UserError
from sut.parallel import hosts
from sut.storage.checkpoints import Progress
from sut.storage.run_folder import RunFolder
from sut.training.train_state import TrainState

_copy = jax.jit(lambda state: jax.tree.map(jnp.copy, state))


class Saver:
    """Hosts talk to each other only in `start` and `finish`, which all call at the same updates."""

    def __init__(self, run: RunFolder, update: int, note: Callable[[str], None]) -> None:
        self.update = update  # Of the last checkpoint that was started.
        self._run, self._note, self._thread = run, note, ThreadPoolExecutor(1)
        self._pending: tuple[Progress, Future[None]] | None = None

    def start(self, progress: Progress, state: TrainState) -> None:
        """The next update overwrites the state, so a copy is saved."""
        self.finish()
        if hosts.is_leader():
            self.upload_logs()
        is_first, progress = not self.update, deepcopy(progress)
        complete = self._run.checkpoints.start_saving(progress, **_copy(state).stored())
        self._pending, self.update = (progress, self._thread.submit(complete)), progress.update
        if is_first:  # A log that runs on past it, with no checkpoint, means that they were lost.
            self.finish()

    def poll(self) -> None:
        """On one host, a failure need not wait for the next checkpoint to show."""
        if self._pending and self._pending[1].done() and jax.process_count() == 1:
            self.finish()

    def finish(self) -> None:
        """Wait until the checkpoint is whole, and only then delete those that it replaces."""
        if self._pending is None:
            return
        (progress, saving), self._pending = self._pending, None
        error = saving.exception()
        if error and not isinstance(error, ResourceError):
            raise error
        if hosts.any_host(bool(error)):
            if hosts.is_leader():
                self._run.checkpoints.discard(progress.update)
            raise error or ResourceError("another host could not save. Its own output says why.")
        if hosts.is_leader():
            self._run.checkpoints.tidy(progress)

    def upload_logs(self) -> None:
        try:
            self._run.upload()
        except UserError as error:
            self._note(f"warning: {error} Training goes on.")

    def close(self) -> None:
        self._thread.shutdown()
