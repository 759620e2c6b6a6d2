"""The tracker for Weights & Biases, which needs the `wandb` extra."""

import os
import secrets
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sut.config import Config
from sut.config.part_settings import WeightsAndBiasesSettings
from sut.errors import StoppedError, UserError
from sut.storage.metrics_file import Record
from sut.system.files import replace_file
from sut.system.text import read_text
from sut.training.trackers import Tracker, scalars


class WeightsAndBiases(Tracker):
    """A run that resumes goes on under the id that its folder holds.

    A W&B run that the user's script opened stays open, and keeps its own config.
    """

    Settings = WeightsAndBiasesSettings
    _run: Any

    def __init__(self, config: Config, folder: Path, resumed_at: int) -> None:
        if not find_spec("wandb"):
            raise UserError("train.trackers=wandb needs sut's `wandb` extra. Install that.")
        super().__init__(config, folder, resumed_at)

    def open(self) -> None:
        import wandb

        self._handled = sys.exception()  # Training may have been started in an `except` block.
        # A sweep's agent allows only the run that it names.
        self._is_borrowed = bool(wandb.run and wandb.run.sweep_id)
        if self._is_borrowed:
            self._run = wandb.run
            return
        stored = self.folder / "wandb.id"
        if not (self.resumed_at and stored.exists()):
            replace_file(stored, secrets.token_hex(8).encode())
        project = os.environ.get("WANDB_PROJECT") or "sut"
        self._run = wandb.init(
            id=read_text(stored).strip(),
            resume="allow",
            reinit="create_new",
            dir=os.environ.get("WANDB_DIR") or self.folder,
            config=self.config.model_dump(mode="json"),
            **{"project": project} | self.settings.model_dump(exclude_none=True),
        )
        # W&B drops what is logged at a step that it has passed, and a resumed run may repeat some.
        self._run.define_metric("*", step_metric="update")

    def write(self, record: Record) -> None:
        self._run.log(scalars(record) | {"update": record["update"]})

    def close(self) -> None:
        if self._is_borrowed:
            return
        error = sys.exception()  # What ended training, since this is called on its way out.
        status = 128 + error.signal if isinstance(error, StoppedError) else 1
        self._run.finish(exit_code=0 if error in (None, self._handled) else status)
