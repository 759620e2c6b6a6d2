"""What runs and exports share: a marker with a format version, a config and weights."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from sut.config import Config, EvalConfig, MeshConfig, ModelConfig
from sut.config.files import Overrides, as_words, dump_config, load_config
from sut.config.keys import keys_of
from sut.config.own_parts import source_hashes, warn_of_changed_sources
from sut.data.provenance import PROVENANCE_FILES, DataFile
from sut.errors import UserError
from sut.kernels import PLAIN_XLA
from sut.model.weights import Weights
from sut.storage.changes import forbidden_changes, may_change
from sut.storage.markers import not_a_model
from sut.storage.migrations import FORMAT_VERSION
from sut.system.files import EXPORT_MARKER, Location, is_remote, local_path, replace_file
from sut.system.remote import Mirror
from sut.system.text import read_text

WEIGHTS_FILE = "weights.safetensors"  # Of an export.


class ModelFolder(ABC):
    MARKER: ClassVar[str]

    def __init__(self, path: Location) -> None:
        self._mirror = Mirror(path) if is_remote(path) else None
        # Its files, or a local copy of the small ones.
        self.path = self._mirror.path if self._mirror else local_path(path).absolute()
        self.location = self._mirror.url if self._mirror else str(self.path)
        self.download()
        self.marker = self.path / self.MARKER
        self.config = self.path / "config.yaml"

    @property
    def contents(self) -> list[Path]:
        """Every file and folder that is, or may become, a part of the model, but the task's."""
        return [self.marker, self.config, *(self.path / name for name in PROVENANCE_FILES)]

    def download(self) -> None:
        if self._mirror:
            self._mirror.pull(but=WEIGHTS_FILE)

    def upload(self) -> None:
        if self._mirror:
            self._mirror.push(last=self.MARKER)

    @abstractmethod
    def read_weights(self, shapes: Weights, config: EvalConfig) -> tuple[Weights, list[int]]:
        """The weights, sharded as `shapes` are, and the updates whose mean they are."""

    def withheld_files(self) -> dict[str, list[DataFile]]:
        """By data key, those whose paths the config leaves out."""
        return {}

    def trained_config(self) -> Config:
        self._read_marker("format_version")
        if not self.config.is_file():
            raise UserError(f"{self.config} is missing. Restore it from a copy.")
        config = load_config(self.config)
        recorded = json.loads(read_text(self.marker)).get("sources", {})
        warn_of_changed_sources(config, recorded, self.location)
        return config

    def read_config(self, overrides: Overrides = ()) -> Config:
        """For inference. The mesh and kernels of training may not suit this machine."""
        trained = self.trained_config()
        anywhere = [f"mesh.{axis}={size}" for axis, size in MeshConfig()]
        anywhere += ["model.kernels=auto"] * (trained.model.kernels not in PLAIN_XLA)
        config = load_config(self.config, [*anywhere, *as_words(overrides)])
        changes = forbidden_changes("eval", trained, config, self.MARKER == EXPORT_MARKER)
        for key, (old, new) in changes.items():
            keys = keys_of(ModelConfig, "model.")
            free = ", ".join(x for x in keys if may_change(x, "eval", trained, config))
            raise UserError(
                f"{key} was {old} when these weights were made, and cannot become {new}. You "
                f"can set {free}, decode, eval and mesh keys, and where data comes from."
            )
        return config

    def write_config(self, config: Config, **notes: Any) -> None:
        notes |= {"sources": hashes} if (hashes := source_hashes(config)) else {}
        marker = json.dumps({"format_version": FORMAT_VERSION, **notes}) + "\n"
        replace_file(self.marker, marker.encode())
        replace_file(self.config, dump_config(config).encode())

    def _read_marker(self, field: str, **defaults: Any) -> Any:
        if not self.marker.is_file():
            raise not_a_model(self.location)
        try:
            marker = json.loads(read_text(self.marker))
            if (version := marker["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise UserError(
                    f"{self.location} has format version {version}, and this release reads "
                    f"versions up to {FORMAT_VERSION}. Upgrade sut."
                )
            return (defaults | marker)[field]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise UserError(f"{self.marker} is damaged. Restore it from a copy.") from error
