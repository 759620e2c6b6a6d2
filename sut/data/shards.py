"""The files that a folder or a glob stands for."""

import glob
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from sut.data.table_files import has_records
from sut.errors import UserError
from sut.system.files import EXPORT_MARKER, RUN_MARKER
from sut.system.user_cache import user_cache

# Spark leaves a `_SUCCESS` beside its shards, and the Hub a `README.md`.
_NOTES = re.compile(r"(readme|licen[cs]e)(\.(md|rst|txt))?|dataset_infos?\.json|_[^.]*", re.I)
_PREPARED = re.compile(r"[a-z]+-[0-9a-f]{16}")  # As `cache_folder` names its folders.


def shards(name: str) -> list[Path] | None:
    """In sorted order, or None if the name is neither."""
    if not (search := folder_and_pattern(name)):
        return None
    folder, pattern = search
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (Skips hidden files.)
    is_ours = cache(lambda place: _is_ours(folder / place))
    paths = (x for x in map(Path, sorted(set(names))) if not any(map(is_ours, x.parents[:-1])))
    files = [x for path in paths if not ((x := folder / path).is_dir() or _is_our_lock(x))]
    return [path for path in files if not _NOTES.fullmatch(path.name)] or files


def folder_and_pattern(name: str) -> tuple[Path, str] | None:
    """Where to look, and for what. A path that exists is never a glob."""
    path = Path(name)
    if path.is_dir():
        return path, "**/*"
    if path.exists() or Path(f"{name}.gz").exists():
        return None
    # The config has made the path absolute, and the working folder may have a `[` in its name.
    folder = next((parent for parent in path.parents if parent.is_dir()), Path())
    pattern = str(path.relative_to(folder))
    return (folder, pattern) if glob.escape(pattern) != pattern else None


def refuse_strays(folder: str, files: Sequence[Path]) -> None:
    """A script, an index or a backup beside the shards would be read as text."""
    known = [x for x in files if has_records(x) or x.name.lower().endswith((".txt", ".txt.gz"))]
    if known and (others := set(files).difference(known)):
        raise UserError(
            f"{min(others)} is of another kind than {known[0].name}, and may be no data. Move it "
            f"out of {folder}, or give a glob for the files to read, such as "
            f"'{folder}/**/*{known[0].suffix}' or, for all, '{folder}/**/*'."
        )


def _is_ours(folder: Path) -> bool:
    """Whether it is a run, an export or a part of a cache."""
    markers = (folder / name for name in (RUN_MARKER, EXPORT_MARKER))
    return (
        any(map(_is_marker, markers))
        or bool(_PREPARED.fullmatch(folder.name) and (folder / "manifest.json").exists())
        or folder.resolve() == user_cache().resolve()
    )


def _is_marker(path: Path) -> bool:
    """A user's own data could have the same name."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(64).startswith(b'{"format_version"')
    return False


def _is_our_lock(path: Path) -> bool:
    return path.suffix == ".lock" and bool(_PREPARED.fullmatch(path.stem))
