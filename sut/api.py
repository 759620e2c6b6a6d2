"""Training and opening models from Python. JAX is imported when one of these is first called."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sut.errors import StoppedError, UserError
from sut.system.files import Location

if TYPE_CHECKING:
    from sut.config import Config
    from sut.inference.trained import TrainedModel
    from sut.training.callbacks import Callback

Overrides = Mapping[str, Any] | Sequence[str]


def load(run: Location, overrides: Overrides = ()) -> "TrainedModel":
    """Open a run or an export. `overrides` is a dictionary, or a list of `KEY=VALUE`."""
    from sut.inference.trained import TrainedModel
    from sut.system.compile_cache import keeping_compiled_programs

    with keeping_compiled_programs():
        return TrainedModel.open(run, overrides)


def train(
    config: "Location | Config",
    overrides: Overrides = (),
    *,
    out: Location | None = None,
    callbacks: Sequence["Callback"] = (),
) -> "TrainedModel":
    """Train, or resume the run in `out`, and give the model as `load` would.

    `config` is a preset, the path of a YAML file, or a `Config`. `out` defaults to `runs/CONFIG`.
    Each callback is given an `Event` at each logged update.
    """
    from sut.system.compile_cache import keeping_compiled_programs

    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError("callbacks must be a list of functions, each of which takes an event.")
    try:
        with keeping_compiled_programs(), training(config, overrides, out, callbacks) as model:
            return model
    except StoppedError as error:
        if error.signal == signal.SIGINT:  # So that a loop over many runs ends too.
            raise KeyboardInterrupt(str(error)) from None
        raise


@contextmanager
def training(
    config: "Location | Config",
    overrides: Overrides,
    out: Location | None,
    callbacks: Sequence["Callback"] = (),
    owns_process: bool = False,
) -> Iterator["TrainedModel"]:
    """`train`, with the run still locked within the block."""
    from sut.config import Config
    from sut.config.files import load_config
    from sut.inference.trained import TrainedModel
    from sut.parallel import hosts
    from sut.storage.run_folder import RunFolder
    from sut.training.assembly import claimed_trainer

    with hosts.all_or_none():
        settings = load_config(config, overrides)
    name = settings.data.task if isinstance(config, Config) else Path(config).stem
    run = RunFolder(out or f"runs/{name}")
    with claimed_trainer(settings, run, callbacks) as trainer:
        trainer.train(owns_process)
        same = [f"mesh.{axis}={size}" for axis, size in settings.mesh]
        same.append(f"model.kernels={settings.model.kernels}")
        yield TrainedModel.open(run.location, same, trainer.task)
