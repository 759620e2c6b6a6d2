"""Hashes of what a config reads from outside itself: data, a model to start from, users' parts."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from sut.config import Config
from sut.config.files import flatten
from sut.config.keys import look_up
from sut.config.own_parts import source_hashes
from sut.data.digests import digest
from sut.storage.models import open_folder
from sut.system.remote import exists, local_copy


def content_hashes(config: Config) -> list[str]:
    """They stay the same when files move. Generated data and our own parts have none."""
    found = [*map(_hash_of_file, _files(config)), *source_hashes(config).values()]
    if config.train.init_from:
        origin = open_folder(config.train.init_from)
        names = [*(x.name for x in origin.contents), *config.data.part("task").stored_files]
        folder = local_copy(origin.location)
        found += map(_hash_of_file, _within(folder / name for name in names))
    return found


def _files(config: Config) -> Iterator[Path]:
    data = config.data
    # A task that lists no files may read any in its folder.
    names = [*data.part("task").data_files(data)] or [data.path, data.train, data.valid, data.test]
    names += [data.vocabulary, data.archives]
    for name in filter(None, names):
        present = next(filter(exists, (name, f"{name}.gz")), None)
        yield from _within([local_copy(present)] if present else [])
    for key, value in flatten(config).items():
        # A part's own setting may name a file.
        is_text = isinstance(value, str | Path) and (known := look_up(key)) and known.part
        if is_text and os.path.isfile(value):  # noqa: PTH113 (Path's own raises on long text.)
            yield Path(value)


def _within(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        yield from (x for x in (path, *sorted(path.rglob("*"))) if x.is_file())


def _hash_of_file(path: Path) -> str:
    status = path.stat()
    return _hash(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=4096)
def _hash(path: Path, _version: tuple[int, ...]) -> str:
    """Every trial of a study asks for the same files."""
    return digest(path)
