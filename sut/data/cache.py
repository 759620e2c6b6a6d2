"""Prepared data, kept in folders that are named after everything their content depends on."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from sut.config import DataConfig
from sut.errors import UserError
from sut.user_cache import user_cache

FORMAT_VERSION = 1


def cache_root(config: DataConfig) -> Path:
    return Path(config.cache) if config.cache else user_cache()


def cached(
    config: DataConfig, kind: str, inputs: dict[str, Any], build: Callable[[Path], None]
) -> Path:
    """The folder that `build` fills, which gets its name only once it is whole."""
    manifest = json.dumps({"format_version": FORMAT_VERSION, **inputs}, indent=2, sort_keys=True)
    folder = cache_root(config) / f"{kind}-{hashlib.sha256(manifest.encode()).hexdigest()[:16]}"
    if folder.is_dir():
        return folder
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():  # Another process may have built it while this one waited.
                unfinished = folder.with_suffix(".unfinished")
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir()
                build(unfinished)
                (unfinished / "manifest.json").write_text(manifest, encoding="utf-8")
                unfinished.rename(folder)
    except OSError as error:
        raise UserError(
            f"cannot prepare {folder}: {error.strerror}. Set data.cache to a folder with room."
        ) from error
    return folder
