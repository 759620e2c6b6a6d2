"""Prepared data, kept in folders that are named after everything their content depends on."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sut.config import DataConfig
from sut.data.corpus import digest
from sut.errors import UserError
from sut.system.files import delete_drafts, drafting
from sut.system.locks import locked
from sut.system.printable import warn
from sut.system.user_cache import user_cache

FORMAT_VERSION = 1
_MANIFEST, _CHECKSUMS = "manifest.json", "checksums.json"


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
) -> Path:
    """The folder that `build` fills, which gets its name only once it is whole.

    One that is damaged later is built again. Release 0.1.0 kept no checksums, so `is_well_formed`
    judges a folder without them. It may also raise on what it cannot read.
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
            with drafting(folder) as draft:
                draft.mkdir()
                build(draft)
                (draft / _MANIFEST).write_text(_manifest(inputs), encoding="utf-8")
                checksums = {path.name: digest(path) for path in sorted(draft.iterdir())}
                (draft / _CHECKSUMS).write_text(json.dumps(checksums, indent=2), encoding="utf-8")
                if folder.exists():
                    shutil.rmtree(folder)
    except OSError as error:
        raise UserError(
            f"cannot prepare {folder}: {error.strerror}. Set data.cache to a folder with room."
        ) from error
    return folder


def _manifest(inputs: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **inputs}, indent=2, sort_keys=True)


def _is_intact(folder: Path, is_well_formed: Callable[[Path], bool]) -> bool:
    try:
        if not (folder / _CHECKSUMS).exists():
            return folder.is_dir() and is_well_formed(folder)
        checksums = dict(json.loads((folder / _CHECKSUMS).read_bytes()))
        return _MANIFEST in checksums and all(
            digest(folder / name) == checksum for name, checksum in checksums.items()
        )
    except (OSError, ValueError, LookupError, TypeError, RecursionError, UserError):
        return False
