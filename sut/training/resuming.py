"""Deciding whether a config may continue the run that is already in a folder."""

from sut.config import Config
from sut.config_files import differences
from sut.errors import UserError
from sut.storage.checkpoints import Progress
from sut.storage.run_folder import RunFolder

_FIXED = ("model.", "data.", "optimizer.name", "train.seed")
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


def check_same_run(run: RunFolder, config: Config, progress: Progress) -> list[str]:
    """Refuses another model or task. Returns the changes that are allowed, in words."""
    changes = differences(run.trained_config(), config)
    for key, (old, new) in changes.items():
        if key.startswith(_FIXED) and key not in _FREE:
            raise UserError(
                f"{run.path} holds a different run: its {key} is {old}, not {new}. "
                f"Choose another --out, or resume with `sut train {run.config} --out {run.path}`."
            )
    if config.train.updates < progress.update:
        raise UserError(
            f"{run.path} has already had {progress.update} updates, more than "
            f"train.updates={config.train.updates}. Raise that, or choose another --out."
        )
    return [f"{key} changes from {old} to {new}" for key, (old, new) in changes.items()]


def check_same_as_leader(run: RunFolder, config: Config) -> None:
    """For the other hosts, once the leader has written its config."""
    if not run.marker.exists():
        raise UserError(f"this host cannot see host 0's {run.path}. Put --out on a shared disk.")
    for key, (leaders, own) in differences(run.trained_config(), config).items():
        if key.removeprefix("data.") not in _PLACES:
            raise UserError(f"{key} is {own} here and {leaders} on host 0. Give all one command.")


def check_same_data(run: RunFolder, progress: Progress, fingerprint: str) -> None:
    if fingerprint != progress.data_fingerprint:
        raise UserError(
            f"{run.path} was trained or validated on different data. "
            "Give the data and the train.validation_examples that it had, or choose another --out."
        )
