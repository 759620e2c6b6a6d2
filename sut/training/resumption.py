"""Deciding whether a config may continue the run that is already in a folder."""

from collections.abc import Callable
from itertools import count

import jax
import jax.numpy as jnp

from sut.config import Config
from sut.config.data import DATA_FILE_KEYS, DATA_FOLDER_KEYS
from sut.config.files import differences
from sut.errors import UserError
from sut.model.weights import roles_of, state_of
from sut.storage.changes import forbidden_changes
from sut.storage.checkpoints import Checkpoints, Progress
from sut.storage.metrics_file import read_records
from sut.storage.migrations import trained_variables
from sut.storage.run_folder import RunFolder
from sut.training.optimizer import make_optimizer
from sut.training.segments import Carry
from sut.training.step import TrainStep
from sut.training.train_state import TrainState


def check_same_run(run: RunFolder, config: Config) -> None:
    """Refuses another model or task. The data may move, since its fingerprint is checked later."""
    trained = run.trained_config()
    for key, (old, new) in forbidden_changes("resume", trained, config).items():
        if key.endswith(".selection_bias") and config.loss.balance == "bias":
            key, old, new = "loss.balance", trained.loss.balance, "bias"
        raise UserError(
            f"{run.location} holds a different run: its {key} is {old}, not {new}. "
            "Choose another --out, or resume with "
            f"`sut train {run.location}/config.yaml --out {run.location}`."
        )


def changes(run: RunFolder, config: Config, progress: Progress) -> list[str]:
    """Describes each key that the resumed run changes."""
    if config.train.updates < progress.update:
        epochs = config.train.epochs
        limit = f"train.epochs={epochs:g}" if epochs else f"train.updates={config.train.updates}"
        raise UserError(
            f"{run.location} has already had {progress.update} updates, more than {limit}. "
            "Raise that, or choose another --out."
        )
    found = differences(run.trained_config(), config)
    return [f"{key} changes from {old} to {new}" for key, (old, new) in found.items()]


def saved_state(
    checkpoints: Checkpoints, update: int, step: TrainStep, note: Callable[[str], None]
) -> TrainState:
    shapes, variables = step.state_shapes(), state_of(step.model)
    if not variables or checkpoints.format_version(update) > 2:
        return TrainState.restored(**checkpoints.load(update, **shapes.stored()))
    optimizer = make_optimizer(step.config.optimizer, update, roles_of(step.model))
    of_all = step.partitioner.placed(jax.eval_shape(optimizer.init, shapes.weights))
    stored = checkpoints.load(update, weights=shapes.weights, optimizer=of_all)
    note(
        f"warning: gradients no longer train {', '.join(variables)}. "
        "Make each an nnx.Param if they should"
    )
    needed = trained_variables.only(stored["optimizer"], shapes.optimizer)
    return TrainState(stored["weights"], needed)


def starting_carry(
    checkpoints: Checkpoints, progress: Progress, shapes: Carry, note: Callable[[str], None]
) -> Carry:
    """That of the checkpoint, if it has one of these shapes, or else an empty one."""
    if progress.carried_shape == [*shapes.batch.source.shape]:
        return checkpoints.load(progress.update, carry=shapes)["carry"]
    if progress.carried_shape:
        note("the batch has another shape now, so each row starts a new example")
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)


def check_nothing_was_saved(run: RunFolder) -> None:
    """Refuses to restart a run without checkpoints, if its log shows that it once had one."""
    if not (records := read_records(run.metrics)):
        return
    train, reached = run.trained_config().train, records[-1]["update"]
    if reached > min(train.checkpoint_every, train.validate_every):
        raise UserError(
            f"{run.location} had reached update {reached}, but its checkpoints are gone. "
            f"Restore them to {run.checkpoints.folder}, "
            "or choose another --out to train from the start."
        )


def forget_missing_best(run: RunFolder, progress: Progress) -> list[str]:
    """Drops deleted checkpoints from the ranking, to make room for others. Returns warnings."""
    missing = sorted(set(progress.best_updates) - set(run.checkpoints.updates()))
    for update in missing:
        del progress.best[str(update)]
    return [f"warning: the checkpoint of update {n}, one of the best, is gone" for n in missing]


def settle_old_metrics(run: RunFolder, saved_at: int) -> list[str]:
    """Sets the old log aside if training restarts at update 0. Returns warnings of lost updates."""
    if not (logged := read_records(run.metrics)):
        return []
    if saved_at:
        lost = f"updates {saved_at + 1} to {logged[-1]['update']} were not saved, and run again"
        return [lost] if logged[-1]["update"] > saved_at else []
    names = (run.path / f"metrics.old-{number}.jsonl" for number in count(1))
    kept = run.metrics.rename(next(path for path in names if not path.exists()))
    return [f"warning: with no checkpoint, training starts again. The old metrics are in {kept}"]


def check_same_as_leader(run: RunFolder, config: Config) -> None:
    """The other hosts call this once the leader has written its config."""
    if not run.marker.exists():
        raise UserError(
            f"this host cannot see host 0's {run.location}. "
            "Put --out on a shared disk, or in a bucket."
        )
    for key, (leaders, own) in differences(run.trained_config(), config).items():
        is_derived = key == "train.updates" and config.train.epochs
        is_path = key.removeprefix("data.") in (*DATA_FILE_KEYS, *DATA_FOLDER_KEYS)
        if not (is_path or is_derived):
            raise UserError(f"{key} is {own} here and {leaders} on host 0. Give all one command.")


def check_same_data(run: RunFolder, progress: Progress, fingerprint: str) -> None:
    if fingerprint != progress.data_fingerprint:
        raise UserError(
            f"{run.location} was trained or validated on different data. "
            "Give the data and the train.validation_examples that it had, or choose another --out."
        )
