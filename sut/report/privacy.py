"""People send reports on, so a report has a file's name and a hash of it, and never its path."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from sut.config import Config
from sut.config.files import flatten
from sut.data.digests import digest
from sut.errors import UserError, quote
from sut.system.files import Location, is_remote, local_path
from sut.system.remote import exists, local_copy

_HASH_DIGITS = 16
# Only these folders are hashed. Any other, such as a cache, may hold anything.
_CONTENT_KEYS = ("data.path", "data.train", "data.valid", "data.test", "train.init_from")
_START = r"(?:~?/|[a-z][\w+.-]+://)"


def run_names(runs: Sequence[Location]) -> list[str]:
    """Each folder's name. Where two share one, the parent's is added, or else a number."""
    paths = [Path(run) if is_remote(run) else local_path(run).resolve() for run in runs]
    for path, count in Counter(paths).items():
        if count > 1:
            raise UserError(f"{quote(str(path))} is given twice. Name each run once.")
    for names in ([x.name for x in paths], [Path(x.parent.name, x.name).as_posix() for x in paths]):
        if len(set(names)) == len(names):
            return names
    return [f"{path.name} ({number})" for number, path in enumerate(paths, start=1)]


def shared_settings(config: Config) -> dict[str, Any]:
    """By dotted key. A plugin's settings are of no known type, so a path is told by its form."""
    data_files = [os.fspath(x) for x in config.data.part("task").data_files(config.data)]

    def shared(key: str, text: str) -> str:
        names = (_named(path, data_files, key in _CONTENT_KEYS) for path in _paths_in(text))
        return ", ".join(names) or text

    return {key: _map_text(partial(shared, key), x) for key, x in flatten(config).items()}


def without_paths(value: Any, config: Config) -> Any:
    """For a task's own words, which may quote a path of the config."""
    paths: list[str] = []
    _map_text(lambda text: paths.extend(_paths_in(text)), flatten(config))

    def shortened(text: str) -> str:
        for path in sorted(paths, key=len, reverse=True):
            text = text.replace(path, Path(path).name)
        return text

    return _map_text(shortened, value)


def _paths_in(text: str) -> list[str]:
    """Commas separate several. A word such as `/end` is no path, unless it is on the disk."""
    is_path = re.match(rf"{_START}.", text) and ("/" in text[1:] or os.path.lexists(text))
    return re.split(rf",\s*(?={_START})", text) if is_path else []


def _named(path: str, data_files: Sequence[str], is_content: bool) -> str:
    """A prefix or a pattern stands for the task's files that match it."""
    with suppress(OSError, UserError):
        if exists(os.path.expanduser(path)):  # noqa: PTH111 (Path would drop a URL's slash.)
            return _with_hash(local_copy(path), is_content)
        matching = (x for x in data_files if x.startswith(f"{path}.") or fnmatchcase(x, path))
        names = dict.fromkeys(x + suffix for x in matching for suffix in ("", ".gz"))
        if found := [_with_hash(local_copy(x), is_content) for x in names if exists(x)]:
            return ", ".join(found)
    return Path(path).name


def _with_hash(path: Path, is_content: bool) -> str:
    if path.is_file():
        return f"{path.name} (sha256 {digest(path)[:_HASH_DIGITS]})"
    if not (is_content and path.is_dir()):
        return path.name
    files = sorted(x for x in path.rglob("*") if x.is_file())
    listing = b"".join(os.fsencode(f"{digest(x)}  {x.relative_to(path)}\n") for x in files)
    return f"{path.name} (sha256 {hashlib.sha256(listing).hexdigest()[:_HASH_DIGITS]})"


def _map_text(function: Callable[[str], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {_map_text(function, key): _map_text(function, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(function, x) for x in value]
    return function(os.fspath(value)) if isinstance(value, str | os.PathLike) else value
