"""The training loop: update, log, validate and save, from wherever the run last stopped."""

import math
import time
from contextlib import closing
from typing import Literal

import jax
import numpy as np

from sut.config import Config
from sut.data.batching import Batch, TrainingBatches
from sut.data.examples import Examples
from sut.errors import DivergedError, StoppedError, UserError
from sut.inference.likelihood import Scorer
from sut.kernels import resolve_kernels
from sut.model import PADDING
from sut.model.weights import weights_of
from sut.storage.checkpoints import Progress
from sut.storage.run_folder import RunFolder
from sut.tables import describe_data
from sut.tasks import make_task
from sut.training.display import Display
from sut.training.health import find_problems
from sut.training.interrupts import Interrupts
from sut.training.metrics import MetricsLog, Record, Window
from sut.training.resuming import check_same_data, check_same_run
from sut.training.update import TrainState, Updater


class Trainer:
    """Its caller holds `run.claim()`. Nothing is written until the config and data are accepted."""

    def __init__(self, config: Config, run: RunFolder) -> None:
        self.config, self.run, self.checkpoints = config, run, run.checkpoints
        self.display = Display(config.train.updates)
        saved = self.checkpoints.latest()
        changes = check_same_run(run, config, saved) if saved else []

        self.task = make_task(config, stored=run.path if saved else None)
        self.display.note(f"preparing data for {run.path}")
        self.display.note(describe_data(self.task.prepare()))
        self.batches = TrainingBatches(self._examples("train"), config.train)
        self.validation = self._examples("valid").thinned(config.train.validation_examples)
        # Scores on other validation data could not be ranked against those of the kept checkpoints.
        fingerprint = self.batches.examples.fingerprint() + self.validation.fingerprint()
        self.progress = saved or Progress(fingerprint)
        check_same_data(run, self.progress, fingerprint)
        for change in changes:
            self.display.note(change)

        self.updater = Updater(config, self.task.symbols)
        self.scorer = Scorer(config, self.task.symbols)
        self.window = Window(self.progress.window)
        self.problems: dict[str, str] = {}
        self.saved_at = self.progress.update

    def train(self) -> None:
        self.run.write_config(self.config)
        if not self.saved_at:
            self.task.store(self.run.path)
        self.checkpoints.tidy(self.progress)
        log = MetricsLog(self.run, self.progress.update)
        with Interrupts() as interrupts, closing(log), self.display:
            self._introduce()
            state, batch = self._starting_state(), self._batch(self.progress.update)
            while self.progress.update < self.config.train.updates and not interrupts.received:
                state, batch = self._update(state, batch)
                self._look_back(state, log)
            self._save(state)
        if interrupts.received:
            message = (
                f"stopped and saved at update {self.progress.update}. The same command resumes."
            )
            raise StoppedError(message, interrupts.received)

    def _examples(self, split: Literal["train", "valid"]) -> Examples:
        examples = self.task.examples(split)
        if not len(examples):
            raise UserError(f"the {split} split has no examples. Check the data settings.")
        return examples

    def _introduce(self) -> None:
        parameters = sum(w.size for w in weights_of(self.updater.model).values())
        kernels = resolve_kernels(self.config.model.kernels)
        self.display.note(
            f"{parameters:,} parameters, {kernels} kernels on {jax.devices()[0].device_kind}"
        )
        if self.progress.update:
            self.display.note(f"resuming after update {self.progress.update}")
        if self.progress.update < self.config.train.updates:
            self.display.note("compiling: the first update of each batch shape is slow")

    def _starting_state(self) -> TrainState:
        if not self.progress.update:
            return self.updater.initial_state()
        shapes = self.updater.state_shapes()._asdict()
        return TrainState(**self.checkpoints.load(self.progress.update, **shapes))

    def _batch(self, update: int) -> Batch:
        return self.task.augment(self.batches[update], self.batches.augmentation_rng(update))

    def _update(self, state: TrainState, batch: Batch) -> tuple[TrainState, Batch]:
        """Take one update, and make the next batch while the device is busy with it."""
        start = time.perf_counter()
        state, tallies = self.updater.update(state, batch, np.int32(self.progress.update))
        self.progress.update += 1
        upcoming = self._batch(self.progress.update)
        tallies = jax.device_get(tallies)
        self._require_finite(
            loss=tallies["loss"], gradient=tallies["gradient_norm"], weights=tallies["weight_norm"]
        )
        self.window.add(tallies)
        tokens = sum(int((side != PADDING).sum()) for side in batch)
        self.display.count(time.perf_counter() - start, tokens)
        return state, upcoming

    def _look_back(self, state: TrainState, log: MetricsLog) -> None:
        """Validate, log and save as due. The log comes first, so no saved update is missing."""
        train, update = self.config.train, self.progress.update
        validate = update % train.validate_every == 0 or update == train.updates
        if validate or update % train.log_every == 0:
            record = {"update": update, **self.window.summary()}
            record["tokens_per_second"] = self.display.tokens_per_second
            if validate:
                record["valid"] = self._validate(state)
            log.write(record)
            self.display.log(record)
            self._warn(record)
            self.window.sums.clear()
        elif self.display.wants_redraw:
            self.display.redraw(update, self.window.summary())
        if update % train.checkpoint_every == 0 or update in self.progress.best_updates:
            self._save(state)

    def _validate(self, state: TrainState) -> dict[str, float]:
        found = self.scorer(state.weights, self.validation, self.config.model.threshold)
        accuracy = float(found.exact.mean())
        loss = -float(found.log_probability.sum() / self.validation.target.lengths.sum())
        self._require_finite(validation_loss=loss)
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
        if self.progress.update > self.saved_at:
            self.checkpoints.save(self.progress, **state._asdict())
            self.saved_at = self.progress.update

    def _require_finite(self, **values: float) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                kept = f"The last good checkpoint, of update {self.saved_at}, is kept"
                raise DivergedError(
                    f"non-finite {name.replace('_', ' ')} ({value}) "
                    f"at update {self.progress.update}. "
                    f"{kept if self.saved_at else 'No checkpoint had been saved yet'}. "
                    "Run again with a lower optimizer.learning_rate."
                )
