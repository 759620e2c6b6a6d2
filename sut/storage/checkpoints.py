"""Orbax checkpoints: the latest, and the best on validation data.

Orbax renames a checkpoint into place once it is whole. The latest one names the best, and nothing
else is ever read, so a kill while saving or deleting cannot harm a run.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from jaxtyping import PyTree
from orbax.checkpoint import v1 as ocp

from sut.errors import UserError


@dataclass
class Progress:
    """What a run needs to go on, apart from its arrays."""

    data_fingerprint: str
    update: int = 0
    # The best checkpoints' scores, by update. They are compared in order, and higher is better.
    best: dict[str, list[float]] = field(default_factory=dict)
    window: dict[str, Any] = field(default_factory=dict)  # Tallies that are not yet logged.

    @property
    def best_updates(self) -> list[int]:
        """Best first, and the earlier of two that tie."""
        return sorted(map(int, self.best), key=lambda n: (self.best[str(n)], -n), reverse=True)

    def rank(self, scores: list[float], keep: int) -> None:
        """Count the current update among the best, if it is one of the best `keep`."""
        self.best[str(self.update)] = scores
        self.best = {str(n): self.best[str(n)] for n in self.best_updates[:keep]}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def latest(self) -> Progress | None:
        updates = [int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()]
        if not updates:
            return None
        with self._reading(max(updates)) as path:
            return Progress(**ocp.checkpointables_metadata(path).custom_metadata)

    def load(self, update: int, **shapes: PyTree) -> dict[str, Any]:
        """The named parts, sharded as `shapes` say, however they were saved."""
        with self._reading(update) as path:
            return ocp.load_checkpointables(path, shapes)

    def save(self, progress: Progress, **arrays: PyTree) -> None:
        """Every host calls this, and writes its own shards."""
        path = self.folder / str(progress.update)
        ocp.save_checkpointables(path, arrays, custom_metadata=asdict(progress))

    def tidy(self, progress: Progress) -> None:
        """Delete older checkpoints, and whatever an interrupted save left."""
        for path in self.folder.glob("*"):
            ours = re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", path.name)  # Not a user's copy.
            if ours and path.name not in (str(progress.update), *progress.best):
                shutil.rmtree(path)

    @contextmanager
    def _reading(self, update: int) -> Iterator[Path]:
        path = self.folder / str(update)
        try:
            yield path
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            cause = str(error).partition("\n")[0][:200]
            raise UserError(
                f"cannot read the checkpoint {path} ({cause}). If it is damaged, restore it from a "
                "copy, or move it away to go back to the one before."
            ) from error
