"""The training loop: update, log, validate and save, from wherever the run last stopped."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Literal

import jax

from sut.config import Config
from sut.data.batching import TrainingBatches
from sut.data.examples import Examples
from sut.data.fitting import check_examples
from sut.errors import DivergedError, StoppedError, UserError
from sut.inference.likelihood import Scorer
from sut.model.weights import weights_of
from sut.parallel import Layout, hosts
from sut.storage.checkpoints import Progress
from sut.storage.run_folder import RunFolder
from sut.tables import describe_data
from sut.tasks import make_task
from sut.training.display import Display
from sut.training.feed import Feed, NotFiniteError, require_finite
from sut.training.health import find_problems, pattern_warnings
from sut.training.interrupts import Interrupts
from sut.training.metrics import MetricsLog, Record, Window
from sut.training.profiling import Profiler
from sut.training.resuming import check_same_as_leader, check_same_data, check_same_run
from sut.training.speed import Speedometer
from sut.training.update import TrainState, Updater


@contextmanager
def claimed_trainer(config: Config, run: RunFolder) -> Iterator["Trainer"]:
    """The only trainer in the folder. On several hosts, each enters this."""
    with hosts.all_or_none():
        layout = Layout(config)
    with ExitStack() as held:
        with hosts.leader_first():
            if hosts.is_leader():
                held.enter_context(run.claim())
            else:
                check_same_as_leader(run, config)
            trainer = held.enter_context(closing(Trainer(config, run, layout)))
        yield trainer


class Trainer:
    """Nothing is written until the config and data are accepted."""

    def __init__(self, config: Config, run: RunFolder, layout: Layout) -> None:
        self.config, self.run, self.checkpoints = config, run, run.checkpoints
        self.display = Display(config.train.updates, quiet=not hosts.is_leader())
        saved = self.checkpoints.latest()
        changes = check_same_run(run, config, saved) if saved else []

        self.task = make_task(config, stored=run.path if saved else None)
        self.display.note(f"preparing data for {run.path}")
        self.display.note(describe_data(self.task.prepare()))
        batches = TrainingBatches(self._examples("train"), config.train)
        self.validation = self._examples("valid").thinned(config.train.validation_examples)
        # Scores on other validation data could not be ranked against those of the kept checkpoints.
        fingerprint = batches.examples.fingerprint() + self.validation.fingerprint()
        self.progress = saved or Progress(fingerprint)
        check_same_data(run, self.progress, fingerprint)
        for change in changes:
            self.display.note(change)

        self.updater = Updater(config, self.task.symbols, layout)
        self.speed = Speedometer(layout)
        self.feed = Feed(self.updater, self.task, batches, self.speed)
        self.scorer = Scorer(config, self.task.symbols, layout)
        self.window = Window(self.progress.window)
        self.profiler = Profiler(config.train, run.profile if hosts.is_leader() else None)
        self.problems: dict[str, str] = {}
        self.saved_at = self.progress.update
        self.log = self._open_run() if hosts.is_leader() else None

    def train(self) -> None:
        try:
            with Interrupts() as interrupts, self.display:
                signal = self._take_updates(interrupts)
        except NotFiniteError as error:
            kept = f"The last good checkpoint, of update {self.saved_at}, is kept"
            raise DivergedError(
                f"{error}. {kept if self.saved_at else 'No checkpoint had been saved yet'}. "
                "Run again with a lower optimizer.learning_rate."
            ) from error
        if signal:
            update = self.progress.update
            message = f"stopped and saved at update {update}. The same command resumes."
            raise StoppedError(message, signal)

    def close(self) -> None:
        self.profiler.close()
        if self.log:
            self.log.close()

    def _examples(self, split: Literal["train", "valid"]) -> Examples:
        examples = self.task.examples(split)
        if not len(examples):
            raise UserError(f"the {split} split has no examples. Check the data settings.")
        check_examples(self.config.model, examples)
        return examples

    def _open_run(self) -> MetricsLog:
        self.run.write_config(self.config)
        if not self.saved_at:
            self.task.store(self.run.path)
        self.checkpoints.tidy(self.progress)
        return MetricsLog(self.run, self.progress.update)

    def _take_updates(self, interrupts: Interrupts) -> int:
        """Returns the signal that ended them early, or 0."""

        def signal() -> int:
            # Hosts must stop together, so they wait until an update has told all of them.
            return self.feed.signal if jax.process_count() > 1 else interrupts.received

        self._introduce()
        state, progress = self._starting_state(), self.progress
        self.speed.restart()
        while progress.update < self.config.train.updates and not signal():
            if self.profiler.must_switch(progress.update):
                self.feed.wait()
                with self.speed.paused():
                    self.profiler.switch()
            state, tallies = self.feed.start(state, progress.update, interrupts.received)
            if self.display.wants_redraw and self.speed.updates:
                self.display.redraw(self._record())
            progress.update += 1
            self.window.add(tallies)
            self._look_back(state)
        self._save(state)
        self.profiler.close()
        return signal()

    def _introduce(self) -> None:
        parameters = sum(w.size for w in weights_of(self.updater.model).values())
        self.display.note(f"{parameters:,} parameters, {self.updater.layout.describe()}")
        if self.updater.microbatches > 1:
            self.display.note(f"each update adds up {self.updater.microbatches} microbatches")
        for warning in pattern_warnings(self.config.model, self.feed.batches.examples):
            self.display.note(f"warning: {warning}")
        if self.progress.update:
            self.display.note(f"resuming after update {self.progress.update}")
        if self.progress.update < self.config.train.updates:
            self.display.note("compiling: the first update of each batch shape is slow")

    def _starting_state(self) -> TrainState:
        if not self.progress.update:
            return jax.block_until_ready(self.updater.initial_state())
        shapes = self.updater.state_shapes()._asdict()
        return TrainState(**self.checkpoints.load(self.progress.update, **shapes))

    def _look_back(self, state: TrainState) -> None:
        """Validate, log and save as due. The log comes first, so no saved update is missing."""
        train, update = self.config.train, self.progress.update
        validate = update % train.validate_every == 0 or update == train.updates
        if validate or update % train.log_every == 0:
            self.feed.wait()
            record = self._record() | ({"valid": self._validate(state)} if validate else {})
            if self.log:
                self.log.write(record)
            self.display.log(record)
            self._warn(record)
            self.window.clear()
            self.speed.restart()
        if update % train.checkpoint_every == 0 or update in self.progress.best_updates:
            self._save(state)

    def _record(self) -> Record:
        record, updates = self.window.summary(), self.window.updates
        speed = self.speed.read(record["tokens"] / updates, record["macs"] / updates)
        return {"update": self.progress.update, **record, **speed}

    def _validate(self, state: TrainState) -> dict[str, float]:
        found = self.scorer(state.weights, self.validation, self.config.model.threshold)
        accuracy = float(found.exact.mean())
        loss = -float(found.log_probability.sum() / self.validation.target.lengths.sum())
        require_finite("validation loss", loss, self.progress.update)
        ranking = [accuracy, -loss] if self.task.ranked_by == "accuracy" else [-loss]
        self.progress.rank(ranking, self.config.train.keep_best)
        depth = float(found.steps.sum() / found.tokens.sum())
        return {"accuracy": accuracy, "loss": loss, "mean_depth": depth}

    def _warn(self, record: Record) -> None:
        """Say each problem when it begins, not again at every line."""
        known, self.problems = self.problems, find_problems(record, self.config.model)
        for name, problem in self.problems.items():
            if name not in known:
                self.display.note(f"warning: {problem}")

    def _save(self, state: TrainState) -> None:
        if self.progress.update == self.saved_at:
            return
        self.feed.wait()
        with self.speed.paused():
            self.progress.window = self.window.stored()
            self.checkpoints.save(self.progress, **state._asdict())
            if hosts.is_leader():
                self.checkpoints.tidy(self.progress)
        self.saved_at = self.progress.update
