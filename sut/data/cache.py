"""Prepared data, kept in folders that are named after everything their content depends on."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from sut.config import DataConfig
from sut.data.digests import digest, remembered_digests
from sut.errors import UserError
from sut.system.files import delete_drafts, drafting
from sut.system.locks import locked
from sut.system.printable import warn
from sut.system.user_cache import user_cache

FORMAT_VERSION = 1
_MANIFEST, _CHECKSUMS, _STAMPS = "manifest.json", "checksums.json", ".stamps.json"
_SMALL_FOLDER = 2**22  # Bytes. It is checked in full each time.


def cache_root(config: DataConfig) -> Path:
    return Path(config.cache) if config.cache else user_cache()


def cache_folder(config: DataConfig, kind: str, inputs: dict[str, Any]) -> Path:
    name = hashlib.sha256(_manifest(inputs).encode()).hexdigest()[:16]
    return cache_root(config) / f"{kind}-{name}"


def cached(
    config: DataConfig,
    kind: str,
    inputs: dict[str, Any],
    build: Callable[[Path], None],
    is_well_formed: Callable[[Path], bool] = lambda folder: False,
    resumes: bool = False,
) -> Path:
    """The folder that `build` fills, which gets its name only once it is whole.

    One that is damaged later is built again. Release 0.1.0 kept no checksums, so `is_well_formed`
    judges a folder without them. It may also raise on what it cannot read.
    A build that `resumes` is given the folder as an interrupted one left it.
    """
    folder = cache_folder(config, kind, inputs)
    if _is_intact(folder, is_well_formed):
        return folder
    try:
        with locked(folder.with_suffix(".lock")):
            if _is_intact(folder, is_well_formed):  # Another process built it meanwhile.
                return folder
            if folder.exists():
                warn(f"{folder} is damaged, so it is being prepared again")
            delete_drafts(folder)
            with (_lasting_draft if resumes else drafting)(folder) as draft:
                draft.mkdir(exist_ok=True)
                build(draft)
                (draft / _MANIFEST).write_text(_manifest(inputs), encoding="utf-8")
                names = {path.name for path in draft.iterdir()} - {_CHECKSUMS, _STAMPS}
                checksums = _checksums(draft, sorted(names))
                (draft / _CHECKSUMS).write_text(json.dumps(checksums, indent=2), encoding="utf-8")
                if folder.exists():
                    shutil.rmtree(folder)
    except OSError as error:
        raise UserError(
            f"cannot prepare {folder}: {error.strerror}. Set data.cache to a folder with room."
        ) from error
    return folder


def checksum_of(folder: Path, name: str) -> str:
    """Of a file in a folder that `cached` gave."""
    return json.loads((folder / _CHECKSUMS).read_bytes())[name]


def file_digests(config: DataConfig, paths: Sequence[Path]) -> list[str]:
    """A file is read only if it has changed since it was last read."""
    found = []
    try:
        for parent, files in groupby(paths, lambda path: path.parent):
            name = hashlib.sha256(bytes(parent)).hexdigest()[:16]
            found += remembered_digests(
                list(files), cache_root(config) / ".digests" / f"{name}.json"
            )
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}. Check it.") from error
    return found


@contextmanager
def _lasting_draft(folder: Path) -> Iterator[Path]:
    draft = folder.with_name(f".partial.{folder.name.replace('-', '.')}")
    try:
        yield draft
    except UserError:  # The files must be corrected, so no later build will have these inputs.
        shutil.rmtree(draft, ignore_errors=True)
        raise
    draft.replace(folder)


def _checksums(folder: Path, names: Sequence[str]) -> dict[str, str]:
    paths = [folder / name for name in names]
    is_small = sum(path.stat().st_size for path in paths) < _SMALL_FOLDER
    found = map(digest, paths) if is_small else remembered_digests(paths, folder / _STAMPS)
    return dict(zip(names, found, strict=True))


def _manifest(inputs: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **inputs}, indent=2, sort_keys=True)


def _is_intact(folder: Path, is_well_formed: Callable[[Path], bool]) -> bool:
    try:
        if not (folder / _CHECKSUMS).exists():
            return folder.is_dir() and is_well_formed(folder)
        checksums = dict(json.loads((folder / _CHECKSUMS).read_bytes()))
        return _MANIFEST in checksums and _checksums(folder, list(checksums)) == checksums
    except (OSError, ValueError, LookupError, TypeError, RecursionError, UserError):
        return False
