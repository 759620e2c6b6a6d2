"""Deciding whether a config may continue the run that is already in a folder."""

from itertools import count

from sut.config import Config
from sut.config.files import differences
from sut.errors import UserError
from sut.storage.checkpoints import Progress
from sut.storage.metrics_file import read_records
from sut.storage.run_folder import RunFolder

_FIXED = ("model.", "data.", "optimizer.name", "train.seed", "train.init_from", "train.best_metric")
# The data may move, since its fingerprint is checked. The others leave training as it was.
_PLACES = ("path", "train", "valid", "test", "cache", "tfds_dir", "archives")
_FREE = (
    "model.kernels",
    "model.dtype",
    "model.remat",
    "data.max_length",
    "data.generated_tests",
    "data.test_length",
    *(f"data.{p}" for p in _PLACES),
)


def check_same_run(run: RunFolder, config: Config) -> None:
    """Refuses another model or task."""
    own = [f"data.{config.data.task}.{name}" for name in config.data.part("task").free_settings]
    for key, (old, new) in differences(run.trained_config(), config).items():
        if key.startswith(_FIXED) and key not in (*_FREE, *own):
            raise UserError(
                f"{run.location} holds a different run: its {key} is {old}, not {new}. "
                "Choose another --out, or resume with "
                f"`sut train {run.location}/config.yaml --out {run.location}`."
            )


def changes(run: RunFolder, config: Config, progress: Progress) -> list[str]:
    """Those that are allowed, in words."""
    if config.train.updates < progress.update:
        epochs = config.train.epochs
        limit = f"train.epochs={epochs:g}" if epochs else f"train.updates={config.train.updates}"
        raise UserError(
            f"{run.location} has already had {progress.update} updates, more than {limit}. "
            "Raise that, or choose another --out."
        )
    found = differences(run.trained_config(), config)
    return [f"{key} changes from {old} to {new}" for key, (old, new) in found.items()]


def check_nothing_was_saved(run: RunFolder) -> None:
    """For a folder without a checkpoint. If its log shows that it had one, a restart loses work."""
    if not (records := read_records(run.metrics)):
        return
    train, reached = run.trained_config().train, records[-1]["update"]
    if reached > min(train.checkpoint_every, train.validate_every):  # The log comes first.
        raise UserError(
            f"{run.location} had reached update {reached}, but its checkpoints are gone. "
            f"Restore them to {run.checkpoints.folder}, "
            "or choose another --out to train from the start."
        )


def forget_missing_best(run: RunFolder, progress: Progress) -> list[str]:
    """Or one that is gone would keep its place from those to come. Returns warnings."""
    missing = sorted(set(progress.best_updates) - set(run.checkpoints.updates()))
    for update in missing:
        del progress.best[str(update)]
    return [f"warning: the checkpoint of update {n}, one of the best, is gone" for n in missing]


def settle_old_metrics(run: RunFolder, saved_at: int) -> list[str]:
    """Before starting again from a checkpoint, or from update 0. Returns warnings."""
    if not (logged := read_records(run.metrics)):
        return []
    if saved_at:
        lost = f"updates {saved_at + 1} to {logged[-1]['update']} were not saved, and run again"
        return [lost] if logged[-1]["update"] > saved_at else []
    names = (run.path / f"metrics.old-{number}.jsonl" for number in count(1))
    kept = run.metrics.rename(next(path for path in names if not path.exists()))
    return [f"warning: with no checkpoint, training starts again. The old metrics are in {kept}"]


def check_same_as_leader(run: RunFolder, config: Config) -> None:
    """For the other hosts, once the leader has written its config."""
    if not run.marker.exists():
        raise UserError(
            f"this host cannot see host 0's {run.location}. "
            "Put --out on a shared disk, or in a bucket."
        )
    for key, (leaders, own) in differences(run.trained_config(), config).items():
        is_derived = key == "train.updates" and config.train.epochs
        if key.removeprefix("data.") not in _PLACES and not is_derived:
            raise UserError(f"{key} is {own} here and {leaders} on host 0. Give all one command.")


def check_same_data(run: RunFolder, progress: Progress, fingerprint: str) -> None:
    if fingerprint != progress.data_fingerprint:
        raise UserError(
            f"{run.location} was trained or validated on different data. "
            "Give the data and the train.validation_examples that it had, or choose another --out."
        )
