"""An export: weights as safetensors, with the config and the vocabulary."""

from pathlib import Path

import jax
import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from sut.config import Config, EvalConfig
from sut.data.provenance import NOTES_FILE, DataFile
from sut.errors import UserError
from sut.model.weights import Weights
from sut.storage.data_files import identify_files, without_paths
from sut.storage.folder import WEIGHTS_FILE, ModelFolder
from sut.storage.migrations.block_names import from_format_1
from sut.system.files import EXPORT_MARKER, drafting
from sut.system.remote import local_copy
from sut.tasks import Task

_FILES = TypeAdapter(dict[str, list[DataFile]])


class ExportFolder(ModelFolder):
    MARKER = EXPORT_MARKER

    @property
    def contents(self) -> list[Path]:
        return [*super().contents, self.path / WEIGHTS_FILE]

    def read_weights(self, shapes: Weights, config: EvalConfig) -> tuple[Weights, list[int]]:
        path = local_copy(f"{self.location}/{WEIGHTS_FILE}")
        try:
            weights = from_format_1(load_file(path))
        except (OSError, SafetensorError, TypeError) as error:
            raise UserError(f"cannot read {path} ({error}). Export the run again.") from error
        if {n: x.shape for n, x in weights.items()} != {n: x.shape for n, x in shapes.items()}:
            raise UserError(
                f"{path} does not fit {self.config}. "
                "Undo any change to that config, or export the run again."
            )
        updates = self._read_marker("updates")
        if not isinstance(updates, list) or any(type(update) is not int for update in updates):
            raise UserError(f"{self.marker} is damaged. Export the run again.")
        shardings = {name: x.sharding for name, x in shapes.items()}
        return jax.device_put(weights, shardings), updates

    def withheld_files(self) -> dict[str, list[DataFile]]:
        if not (self.path / NOTES_FILE).exists():  # It is from when exports kept their paths.
            return {}
        try:
            return _FILES.validate_python(self._read_marker("data"))
        except ValueError as error:
            raise UserError(f"{self.marker} is damaged. Export the run again.") from error

    def write(self, config: Config, task: Task, weights: Weights, updates: list[int]) -> None:
        """The folder appears whole or not at all, and replaces nothing but an empty one."""
        # Safetensors copies an array's memory as it lies, and a TPU's may not be in C order.
        arrays = {name: np.asarray(x, order="C") for name, x in jax.device_get(weights).items()}
        # Files may have changed since training, so the hashes taken then come first.
        files = task.provenance.notes.files or identify_files(config.data)
        provenance = task.provenance.noting(files=files)
        listed = _FILES.dump_python(files)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with drafting(self.path) as place:
                draft = ExportFolder(place)
                draft.path.mkdir()
                (draft.path / WEIGHTS_FILE).write_bytes(save(arrays))
                draft.write_config(without_paths(config), updates=updates, data=listed)
                provenance.store(draft.path)
                task.store(draft.path)
        except OSError as error:
            raise UserError(
                f"cannot export to {self.location}: {error.strerror}. "
                "Choose a new folder for --out."
            ) from error
        self.upload()
