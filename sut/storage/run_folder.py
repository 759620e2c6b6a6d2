"""The layout of a run folder, its format version and its lock."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sut.config import Config
from sut.config_files import dump_config, load_config
from sut.data.text import read_text
from sut.errors import UserError, quote

FORMAT_VERSION = 1
_UNFINISHED = ".unfinished"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.marker = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self._lock = self.path / ".lock"

    def read_config(self, overrides: Sequence[str] = ()) -> Config:
        if not self.marker.is_file():
            raise UserError(
                f"{quote(str(self.path))} is not a run: it has no run.json. "
                "Give the folder that `sut train --out` wrote."
            )
        try:
            version = json.loads(read_text(self.marker))["format_version"]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{self.marker} is damaged. Restore it from a copy.") from error
        if version != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade sut."
            )
        return load_config(self.config, overrides)

    def write_config(self, config: Config) -> None:
        replace_text(self.marker, json.dumps({"format_version": FORMAT_VERSION}) + "\n")
        replace_text(self.config, dump_config(config))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Be the only trainer here. The system frees the lock however the process ends."""
        lock = FileLock(self._lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._refuse_other_files()
            lock.acquire()
        except Timeout as error:
            raise UserError(
                f"another trainer is using {self.path}. Stop it, or choose another --out."
            ) from error
        except OSError as error:
            raise UserError(
                f"cannot write to {self.path}: {error.strerror}. Choose another --out."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def _refuse_other_files(self) -> None:
        if self.marker.exists():
            return
        for ours in (self.config, self.metrics, self.checkpoints, self.tensorboard):
            if ours.exists():
                raise UserError(
                    f"{self.path} is not a run, and training would overwrite its {ours.name}. "
                    "Choose another --out."
                )


def replace_text(path: Path, text: str) -> None:
    """Write so that a kill at any moment leaves either the old file or the new one."""
    unfinished = path.with_name(path.name + _UNFINISHED)
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(path)
