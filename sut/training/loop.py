"""The training loop: update, log, validate and save, from wherever the run last stopped."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp

from sut.config import Config
from sut.doctor.fallback import check_kernels
from sut.errors import DivergedError, StoppedError
from sut.inference.trained import TrainedModel
from sut.model.weights import count_parameters, weights_of
from sut.parallel import hosts
from sut.storage.checkpoints import Progress
from sut.storage.metrics_file import Record
from sut.storage.run_folder import RunFolder
from sut.training.callbacks import Callback, Event
from sut.training.display import Display
from sut.training.fine_tuning import Origin
from sut.training.health import find_problems, pattern_warnings
from sut.training.interrupts import Interrupts
from sut.training.logs import MetricsLog
from sut.training.metrics import Window
from sut.training.optimizer import decay_start
from sut.training.prefetcher import NotFiniteError, Prefetcher, require_finite
from sut.training.profiling import Profiler
from sut.training.resumption import saved_state, starting_carry
from sut.training.saver import Saver
from sut.training.segments import Carry
from sut.training.trackers import Tracker
from sut.training.train_state import TrainState
from sut.training.validation import Validator


class Trainer:
    """`assembly.py` builds its parts."""

    def __init__(
        self,
        config: Config,
        run: RunFolder,
        progress: Progress,
        prefetcher: Prefetcher,
        validator: Validator,
        display: Display,
        trackers: Mapping[str, Tracker],
        callbacks: Sequence[Callback],
        origin: Origin | None,
    ) -> None:
        self.run, self.checkpoints, self.progress = run, run.checkpoints, progress
        self.prefetcher, self.validator, self.display = prefetcher, validator, display
        self.trackers, self.callbacks, self.origin = trackers, callbacks, origin
        self.saver = Saver(run, progress.update, display.note)
        self.step, self.task, self.speed = prefetcher.step, validator.task, prefetcher.speed
        self.config = config
        self.window = Window(progress.window)
        profile = run.profile if hosts.is_leader() else None
        self.profiler = Profiler(config.train, profile, display.note)
        self.problems: dict[str, str] = {}
        self.log: MetricsLog | None = None
        self.stopped = False

    def train(self, owns_process: bool = True) -> None:
        """A second Ctrl-C kills a process that the trainer owns."""
        check_kernels(self.config.model, training=True)
        try:
            with Interrupts(owns_process) as interrupts, self.display:
                signal = self._take_updates(interrupts)
        except NotFiniteError as error:
            self.saver.finish()
            kept = f"The last good checkpoint, of update {self.saver.update}, is kept"
            raise DivergedError(
                f"{error}. {kept if self.saver.update else 'No checkpoint had been saved yet'}. "
                "Run again with a lower optimizer.learning_rate."
            ) from error
        if signal:
            update = self.progress.update
            message = f"stopped and saved at update {update}. The same command resumes."
            raise StoppedError(message, signal)

    def close(self) -> None:
        self.saver.close()
        self.profiler.close()
        if self.log:
            self.log.close()
            self.saver.upload_logs()

    def _take_updates(self, interrupts: Interrupts) -> int:
        """Returns the signal that ended them early, or 0."""

        def signal() -> int:
            # Hosts must stop together, so they wait until an update has told all of them.
            return self.prefetcher.signal if jax.process_count() > 1 else interrupts.received

        self._introduce()
        state, progress = self._starting_state(), self.progress
        state = state._replace(carry=self._starting_carry())
        self._keep_before_decay()
        if hosts.is_leader():  # Only now is the checkpoint known to be whole.
            self.checkpoints.tidy(progress)
            self.log = MetricsLog(
                self.run.metrics, self.trackers, progress.update, self.display.note
            )
        self.speed.restart()
        while progress.update < self.config.train.updates and not (self._is_done or signal()):
            if self.profiler.must_switch(progress.update):
                self.prefetcher.wait()
                with self.speed.paused():
                    self.profiler.switch()
            state, metrics = self.prefetcher.start(state, progress.update, interrupts.received)
            if self.display.wants_redraw and self.speed.updates:
                self.display.redraw(self._record())
            progress.update += 1
            self.window.add(metrics)
            self._validate_log_and_save(state)
            self.saver.poll()
        self._save(state)
        self.saver.finish()
        if self._is_out_of_patience:
            self.display.note(
                f"stopped early: {progress.since_best} validations had no better "
                f"{self.validator.metric} than that of update {progress.best_updates[0]}"
            )
        self.profiler.close()
        return signal()

    @property
    def _is_done(self) -> bool:
        return self.stopped or self._is_out_of_patience

    @property
    def _is_out_of_patience(self) -> bool:
        patience, progress = self.config.train.patience, self.progress
        return bool(patience and progress.best and progress.since_best >= patience)

    def _introduce(self) -> None:
        parameters = count_parameters(self.step.model)
        self.display.note(f"{parameters:,} parameters, {self.step.partitioner.describe()}")
        if self.step.frozen:
            trained = sum(x.size for x in self.step.trained(weights_of(self.step.model)).values())
            self.display.note(f"{trained:,} of them are trained, and the rest are frozen")
        if self.step.microbatches > 1:
            self.display.note(f"each update adds up {self.step.microbatches} microbatches")
        for warning in pattern_warnings(self.config.model, self.prefetcher.batches.examples):
            self.display.note(f"warning: {warning}")
        if (warmup := self.config.optimizer.warmup) > self.config.train.updates:
            self.display.note(f"warning: optimizer.warmup={warmup} outlasts the run. Lower it")
        if self.progress.update:
            self.display.note(f"resuming after update {self.progress.update}")
        if self.progress.update < self.config.train.updates and not self._is_done:
            self.display.note("compiling: the first update of each batch shape is slow")
            self.prefetcher.announce = self.display.note

    def _starting_state(self) -> TrainState:
        if self.origin:
            state, notes = self.origin.starting_state(self.step)
            for note in notes:
                self.display.note(note)
            return jax.block_until_ready(state)
        if not self.progress.update:
            return jax.block_until_ready(self.step.initial_state())
        return saved_state(self.checkpoints, self.progress.update, self.step, self.display.note)

    def _starting_carry(self) -> Carry | None:
        if not self.config.train.segment_steps:
            return None
        batch = self.prefetcher.batches[0]
        shapes = tuple((self.step.fitted_rows(len(side)), side.shape[1]) for side in batch)
        carry = self.step.carry_shapes(shapes)
        return carry and starting_carry(self.checkpoints, self.progress, carry, self.display.note)

    def _validate_log_and_save(self, state: TrainState) -> None:
        """Validate, log and save as due. The log comes first, so no saved update is missing."""
        train, update = self.config.train, self.progress.update
        validate = update % train.validate_every == 0 or update == train.updates
        if validate or update % train.log_every == 0:
            self.prefetcher.wait()
            record = self._record() | ({"valid": self._validate(state)} if validate else {})
            if self.callbacks:
                self._call_back(record, state)
            if self.stopped and not validate:
                record["valid"] = self._validate(state)
            self._log(record)
        self._keep_before_decay()
        kept = (*self.progress.best_updates, *self.progress.before_decay)
        if update % train.checkpoint_every == 0 or update in kept:
            self._save(state)

    def _keep_before_decay(self) -> None:
        """With the best checkpoints so far, which a longer run would still have."""
        progress = self.progress
        if progress.update == decay_start(self.config.optimizer, self.config.train.updates):
            progress.before_decay = [progress.update, *progress.best_updates]

    def _record(self) -> Record:
        record, updates = self.window.summary(), self.window.updates
        speed = self.speed.read(record["tokens"] / updates, record["macs"] / updates)
        epoch = self.progress.update / self.prefetcher.batches.per_epoch
        return {"update": self.progress.update, "epoch": epoch, **record, **speed}

    def _validate(self, state: TrainState) -> dict[str, float]:
        scores, ranking = self.validator(state.for_inference)
        require_finite("validation loss", scores["loss"], self.progress.update)
        self.progress.rank(ranking, self.config.train.keep_best)
        return scores

    def _call_back(self, record: Record, state: TrainState) -> None:
        """Callbacks add to `record`. One that fails must not cost the updates since a save."""
        event = Event(record, partial(self._model, state))
        try:
            for callback in self.callbacks:
                callback(event)
        except Exception:
            if jax.process_count() == 1:
                self._log(record)
                self._save(state)
                self.saver.finish()
            raise
        record |= event.logged
        self.stopped = hosts.any_host(event.stopped)

    def _log(self, record: Record) -> None:
        if self.log:
            self.log.write(record)
        self.display.log(record)
        self._warn(record)
        self.window.clear()
        self.speed.restart()

    def _model(self, state: TrainState) -> TrainedModel:
        """The next update overwrites the state, so this has a copy."""
        weights = jax.tree.map(jnp.copy, state.for_inference)
        return self.validator.model(weights, self.progress.update)

    def _warn(self, record: Record) -> None:
        """Say each problem when it begins, not again at every line."""
        known = self.problems
        self.problems = find_problems(record, self.config.model, self.config.loss.balance)
        for name, problem in self.problems.items():
            if name not in known:
                self.display.note(f"warning: {problem}")

    def _save(self, state: TrainState) -> None:
        if self.progress.update == self.saver.update:
            return
        self.prefetcher.wait()
        with self.speed.paused():
            self.progress.window = self.window.stored()
            self.progress.carried_shape = [*state.carry.batch.source.shape] if state.carry else []
            self.saver.start(self.progress, state)
