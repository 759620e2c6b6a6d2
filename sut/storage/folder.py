"""What runs and exports share: a marker with a format version, a config and weights."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from sut.config import Config, EvalConfig, MeshConfig
from sut.config_files import differences, dump_config, load_config
from sut.data.text import read_text
from sut.errors import UserError, quote
from sut.model.weights import Weights

FORMAT_VERSION = 1


class ModelFolder(ABC):
    MARKER: ClassVar[str]
    # The data and eval keys that the weights depend on.
    SETTLED: ClassVar[tuple[str, ...]] = (
        "data.task",
        "data.split",
        "data.notation",
        "data.source_lang",
        "data.target_lang",
        "data.vocabulary_size",
        "data.symbols",
    )

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.marker = self.path / self.MARKER
        self.config = self.path / "config.yaml"

    @abstractmethod
    def read_weights(self, shapes: Weights, config: EvalConfig) -> tuple[Weights, list[int]]:
        """The weights, sharded as `shapes` are, and the updates whose mean they are."""

    def trained_config(self) -> Config:
        self._read_marker("format_version")
        return load_config(self.config)

    def read_config(self, overrides: Sequence[str] = ()) -> Config:
        """For inference. The mesh of training says nothing of this machine, so it is not kept."""
        any_mesh = [f"mesh.{axis}={size}" for axis, size in MeshConfig()]
        trained, config = self.trained_config(), load_config(self.config, [*any_mesh, *overrides])
        free = [
            "model.threshold",
            "model.kernels",
            "model.dtype",
            "model.attention.normaliser",
            *["model.steps", "model.log_steps"] * trained.model.tied,
        ]
        settled = [*self.SETTLED, *["data.path"] * (trained.data.task == "automaton")]
        for key, (old, new) in differences(trained, config).items():
            allowed = key in free or key.startswith(("data.", "decode.", "eval.", "mesh."))
            if key in settled or not allowed:
                raise UserError(
                    f"{key} was {old} when these weights were made, and cannot become {new}. You "
                    f"can set {', '.join(free)}, decode, eval and mesh keys, and where data comes "
                    "from."
                )
        return config

    def write_config(self, config: Config, **notes: Any) -> None:
        replace_text(self.marker, json.dumps({"format_version": FORMAT_VERSION, **notes}) + "\n")
        replace_text(self.config, dump_config(config))

    def _read_marker(self, field: str) -> Any:
        if not self.marker.is_file():
            raise UserError(
                f"{quote(str(self.path))} is not a run or an export. "
                "Give the folder that `sut train` or `sut export` wrote, or logic-pretrained."
            )
        try:
            marker = json.loads(read_text(self.marker))
            if (version := marker["format_version"]) != FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}. Upgrade sut."
                )
            return marker[field]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{self.marker} is damaged. Restore it from a copy.") from error


def replace_text(path: Path, text: str) -> None:
    """Write so that a kill at any moment leaves either the old file or the new one."""
    unfinished = path.with_name(f"{path.name}.unfinished")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
