"""Orbax checkpoints: the latest, the best on validation data, and any from before a decay.

A checkpoint gets its name once it is written, loses it before it is deleted, and is read back
before any older one goes. The latest one names the rest, and nothing else is ever read. So a kill
at any moment cannot harm a run, and a reader sees a checkpoint whole or not at all.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from orbax.checkpoint import v1 as ocp
from pydantic import TypeAdapter

from sut.errors import (
    ResourceError,
    UserError,
    first_line,
    is_out_of_memory,
    no_space_reason,
    quote,
)
from sut.parallel import hosts
from sut.storage.migrations import FORMAT_VERSION
from sut.storage.migrations.block_names import from_format_1, to_format_1
from sut.storage.migrations.checkpoint_index import add_missing_index
from sut.storage.orbax_io import is_bucket, needs_a_link, orbax
from sut.system.remote import is_refusal, reaching

_UNFINISHED = ".orbax-checkpoint-tmp"
_COMMITTED = "commit_success.txt"  # A bucket cannot rename, so there this file stands for the name.


@dataclass
class Progress:
    """What a run needs to go on, apart from its arrays."""

    data_fingerprint: str
    update: int = 0
    # The best checkpoints' scores, by update. They are compared in order, and higher is better.
    best: dict[str, list[float]] = field(default_factory=dict)
    window: dict[str, Any] = field(default_factory=dict)  # Metrics that are not yet logged.
    since_best: int = 0  # Validations since the chief score last rose to a new best.
    # The checkpoint from before the decay of `wsd`, and those that were then the best.
    before_decay: list[int] = field(default_factory=list)
    # The rows and length of the batch whose state the checkpoint carries to the next update.
    carried_shape: list[int] = field(default_factory=list)

    @property
    def best_updates(self) -> list[int]:
        """Best first, and the earlier of two that tie."""
        return sorted(map(int, self.best), key=lambda n: (self.best[str(n)], -n), reverse=True)

    def rank(self, scores: list[float], keep: int) -> None:
        """Count the current update among the best, if it is one of the best `keep`."""
        is_best = all(scores[0] > other[0] for other in self.best.values())
        self.since_best = 0 if is_best else self.since_best + 1
        self.best[str(self.update)] = scores
        self.best = {str(n): self.best[str(n)] for n in self.best_updates[:keep]}


class MissingCheckpointError(UserError):
    """Perhaps only because a trainer has just replaced it."""


class _ReadBackError(OSError):
    pass


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        """`folder` is a path of Etils if it is remote."""
        # TensorStore drops `link/..` from a path, where the system would follow the link.
        self.folder = folder.resolve() if ".." in folder.parts else folder
        self._replaceable = False
        if needs_a_link(self.folder) and jax.process_count() > 1:  # Each would make its own.
            raise UserError(
                f"several hosts cannot keep checkpoints in {quote(str(folder))}. Choose a path "
                "in UTF-8, with no backslash and no folder whose name ends in `gs:`."
            )

    def updates(self) -> list[int]:
        """Of the checkpoints that are there now, in order."""
        with self._reaching():
            named = [x for x in self.folder.glob("*") if re.fullmatch(r"[1-9][0-9]*", x.name)]
        return sorted(int(path.name) for path in named if self._is_whole(path))

    def latest(self) -> Progress | None:
        while updates := self.updates():
            try:
                return self.progress(updates[-1])
            except MissingCheckpointError:
                if self.updates() == updates:
                    raise
        return None

    def progress(self, update: int) -> Progress:
        with self._reading(update) as path:
            stored = ocp.checkpointables_metadata(path).custom_metadata
            return TypeAdapter(Progress).validate_python(from_format_1(stored))

    def format_version(self, update: int) -> int:
        with self._reading(update) as path:
            return ocp.checkpointables_metadata(path).custom_metadata.get("format_version", 1)

    def load(self, update: int, **shapes: PyTree) -> dict[str, Any]:
        """The named parts, sharded as `shapes` say, however they were saved."""
        with self._reading(update, shapes) as path:
            for part in () if is_bucket(self.folder) else shapes:
                add_missing_index(path / part)
            # A run that was resumed can keep a best checkpoint of an earlier format.
            if "format_version" not in ocp.checkpointables_metadata(path).custom_metadata:
                return from_format_1(ocp.load_checkpointables(path, to_format_1(shapes)))
            return ocp.load_checkpointables(path, shapes)

    def start_saving(self, progress: Progress, **arrays: PyTree) -> Callable[[], None]:
        """Every host calls this, and then what it returns, which may run in another thread.

        That waits for the host's own shards, and reads them back. The arrays must last until then.
        """
        path, earlier = self.folder / str(progress.update), self.updates()
        self._replaceable = progress.update not in earlier

        @contextmanager
        def saving() -> Iterator[Path]:
            try:
                with orbax(path) as place:
                    yield place
            except Exception as error:
                if jax.process_count() == 1:
                    self.discard(progress.update)
                if is_out_of_memory(error) or not _is_the_disks(error):
                    raise
                kept = f"That of update {earlier[-1]} is kept" if earlier else "It was the first"
                remedy = "Check the bucket" if is_bucket(path) else "Make room or mend the disk"
                cause = no_space_reason(error) or first_line(error)
                raise ResourceError(
                    f"cannot save the checkpoint {path}: {cause}. {kept}. "
                    f"{remedy}, then run the same command again."
                ) from error

        with saving() as place:
            self.folder.mkdir(parents=True, exist_ok=True)
            metadata = {"format_version": FORMAT_VERSION, **asdict(progress)}
            response = ocp.save_checkpointables_async(place, arrays, custom_metadata=metadata)

        def complete() -> None:
            with saving() as place:
                response.result()
                _read_back(place, arrays)

        return complete

    def discard(self, update: int) -> None:
        """What is left of a save that failed."""
        if self._replaceable:
            self._delete(self.folder / str(update))
            self._delete(self.folder / f"{update}{_UNFINISHED}")

    def tidy(self, progress: Progress) -> None:
        """Delete what `progress` does not need. Its own checkpoint must have been read first."""
        paths: list[Path] = []
        needed = {*map(str, (progress.update, *progress.before_decay)), *progress.best}
        with suppress(UserError), self._reaching():
            paths = sorted(self.folder.glob("*"), reverse=True)  # Unfinished ones first.
        for path in paths:
            ours = re.fullmatch(rf"\d+({re.escape(_UNFINISHED)}.*)?", path.name)  # Not a copy.
            if ours and path.name not in needed:
                self._delete(path)

    def copy_to(self, other: "Checkpoints", update: int) -> None:
        def copy(source: Path, target: Path) -> None:
            if source.is_dir():
                target.mkdir(parents=True, exist_ok=True)
                for inner in source.iterdir():
                    copy(inner, target / inner.name)
            else:
                with source.open("rb") as reading, target.open("wb") as writing:
                    shutil.copyfileobj(reading, writing)

        with self._reaching():
            copy(self.folder / str(update), other.folder / str(update))

    def delete_after(self, update: int) -> None:
        """The last first, so that at any moment the run can resume."""
        for later in reversed([n for n in self.updates() if n > update]):
            self._delete(self.folder / str(later))
        if (last := self.updates()[-1]) > update:
            raise UserError(f"cannot delete {self.folder / str(last)}. Check its permissions.")

    def _delete(self, path: Path) -> None:
        """What cannot be deleted now only takes room, and is tried again after the next save."""
        with suppress(OSError, UserError), self._reaching():
            if is_bucket(path):
                (path / _COMMITTED).unlink(missing_ok=True)
                path.rmtree()  # type: ignore[attr-defined]
                return
            if _UNFINISHED not in path.name:
                path = path.rename(path.with_name(f"{path.name}{_UNFINISHED}-deleted"))
            shutil.rmtree(path)

    def _is_whole(self, path: Path) -> bool:
        with self._reaching():
            return (path / _COMMITTED if is_bucket(path) else path).exists()

    def _reaching(self) -> AbstractContextManager[None]:
        """A bucket's failures are of many kinds, and few are an OSError. They become UserError."""
        return reaching(self.folder) if is_bucket(self.folder) else nullcontext()

    @contextmanager
    def _reading(self, update: int, shapes: PyTree = None) -> Iterator[Path]:
        path = self.folder / str(update)
        hosts.require_joined()
        try:
            with orbax(path) as place:
                yield place
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            if is_out_of_memory(error):
                raise
            fault = self._fault(update, shapes, error)
            if self._is_whole(path):
                raise fault from error
        if not self._is_whole(path):  # Even if the reading seemed to succeed.
            raise MissingCheckpointError(f"the checkpoint {path} is gone. {self._advice(update)}")

    def _fault(self, update: int, shapes: PyTree, error: Exception) -> UserError:
        path = self.folder / str(update)
        if shapes and (misfit := _misfit(path, shapes)):
            return UserError(
                f"{self.folder.with_name('config.yaml')} does not fit the checkpoint {path}: "
                f"{misfit}. Undo any change to that config, or restore it from a copy."
            )
        if "Permission denied" in str(error):
            return UserError(f"cannot read the checkpoint {path}: Permission denied. Ask for it.")
        return UserError(
            f"cannot read the checkpoint {path} ({first_line(error)}). {self._advice(update)}"
        )

    def _advice(self, update: int) -> str:
        others = [other for other in self.updates() if other != update]
        if not others:
            return "The run has no other. Restore it from a copy, or train with a new --out."
        if others[-1] > update:
            return (
                "Restore it from a copy, or set eval.checkpoint=latest to use that of update "
                f"{others[-1]}."
            )
        return f"Restore it from a copy, or move it away to go back to update {others[-1]}."


def _read_back(path: Path, arrays: dict[str, PyTree]) -> None:
    """As resuming would. One part at a time, so that the devices need less room."""
    differing = []
    for name, part in arrays.items():
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), part
        )
        loaded = ocp.load_checkpointables(path, {name: shapes})[name]
        if not jax.tree.all(jax.tree.map(_same_on_this_host, part, loaded)):
            differing.append(name)
    if differing:  # Only now, since the other hosts wait for this one at each reading.
        raise _ReadBackError(f"its {differing[0]} read back differently")


def _is_the_disks(error: Exception) -> bool:
    """Among several hosts, any other failure most likely means that one was lost."""
    is_clear = no_space_reason(error) or isinstance(error, _ReadBackError) or is_refusal(error)
    return jax.process_count() == 1 or bool(is_clear)


def _same_on_this_host(ours: jax.Array, theirs: jax.Array) -> bool:
    loaded = {shard.device: shard.data for shard in theirs.addressable_shards}
    return all(
        np.array_equal(shard.data, loaded[shard.device], equal_nan=True)
        for shard in ours.addressable_shards
        if shard.replica_id == 0
    )


def _misfit(path: Path, shapes: dict[str, PyTree]) -> str | None:
    """How the stored arrays differ from `shapes`, if their description can be read at all."""

    def by_name(tree: PyTree) -> dict[str, tuple[int, ...]]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(k, simple=True, separator="/"): x.shape for k, x in leaves}

    try:
        with orbax(path) as place:
            stored = from_format_1(ocp.checkpointables_metadata(place).metadata)
        found, wanted = by_name({part: stored[part] for part in shapes}), by_name(shapes)
    except Exception:
        return None
    if not all(jax.tree.leaves(stored[part]) for part in shapes):  # Orbax could not read it.
        return None
    for name in [*wanted, *found]:
        if name not in found or name not in wanted:
            return f"only the {'checkpoint' if name in found else 'config'} has {name}"
        if tuple(found[name]) != wanted[name]:
            return f"{name} has the shape {found[name]} there, and {wanted[name]} by the config"
    return None
