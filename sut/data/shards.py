"""The files that a folder or a glob stands for."""

import glob
from pathlib import Path

from sut.data.table_files import has_records

_ABOUT_THE_DATA = ("readme", "license", "licence")


def shards(name: str) -> list[Path] | None:
    """In sorted order, or None if the name is neither. A path that exists is never a glob."""
    path = Path(name)
    if path.is_dir():
        return _without_notes(_matches(path, "**/*"))
    if path.exists() or Path(f"{name}.gz").exists():
        return None
    # The config has made the path absolute, and the working folder may have a `[` in its name.
    folder = next((parent for parent in path.parents if parent.is_dir()), Path())
    pattern = str(path.relative_to(folder))
    return _matches(folder, pattern) if glob.escape(pattern) != pattern else None


def _matches(folder: Path, pattern: str) -> list[Path]:
    names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (Skips hidden files.)
    return [folder / name for name in sorted(set(names)) if not (folder / name).is_dir()]


def _without_notes(files: list[Path]) -> list[Path]:
    """Spark leaves a `_SUCCESS` beside its shards, and the Hub a `README.md`."""
    if not any(map(has_records, files)):
        return files
    return [
        path
        for path in files
        if has_records(path) or not path.name.lower().startswith(("_", *_ABOUT_THE_DATA))
    ]
