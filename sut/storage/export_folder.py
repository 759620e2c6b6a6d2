"""An export: weights as safetensors, with the config and the vocabulary."""

import tempfile
from pathlib import Path

import jax
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from sut.config import Config, EvalConfig
from sut.errors import UserError
from sut.model.weights import Weights
from sut.storage.folder import ModelFolder
from sut.tasks import Task

_WEIGHTS = "weights.safetensors"


class ExportFolder(ModelFolder):
    MARKER = "export.json"
    SETTLED = (*ModelFolder.SETTLED, "eval.checkpoint", "eval.average")

    def read_weights(self, shapes: Weights, config: EvalConfig) -> tuple[Weights, list[int]]:
        path = self.path / _WEIGHTS
        try:
            weights = load_file(path)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {path} ({error}). Export the run again.") from error
        if {n: x.shape for n, x in weights.items()} != {n: x.shape for n, x in shapes.items()}:
            raise UserError(f"{path} does not fit {self.config}. Export the run again.")
        shardings = {name: x.sharding for name, x in shapes.items()}
        return jax.device_put(weights, shardings), self._read_marker("updates")

    def write(self, config: Config, task: Task, weights: Weights, updates: list[int]) -> None:
        """The folder appears whole or not at all, and replaces nothing but an empty one."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
                draft = ExportFolder(Path(scratch, "export"))
                draft.path.mkdir()
                (draft.path / _WEIGHTS).write_bytes(save(jax.device_get(weights)))
                draft.write_config(config, updates=updates)
                task.store(draft.path)
                draft.path.rename(self.path)
        except OSError as error:
            raise UserError(
                f"cannot export to {self.path}: {error.strerror}. Choose a new folder for --out."
            ) from error
