"""Where prepared data, compiled programs and the native library are kept."""

import os
import stat
import tempfile
from pathlib import Path

from sut.errors import UserError
from sut.system.files import local_path, refuse_url


def user_cache() -> Path:
    if root := os.environ.get("XDG_CACHE_HOME"):
        refuse_url(root, "XDG_CACHE_HOME: ")
        return local_path(root) / "sut"
    usual = local_path("~/.cache/sut")
    # A container's user often has no entry in /etc/passwd, and so no home, or only `/`.
    if usual.is_absolute():
        nearest = next(x for x in (usual, *usual.parents) if os.access(x, os.F_OK))
        if nearest == usual or os.access(nearest, os.W_OK):
            return usual
    return _private_folder()


def _private_folder() -> Path:
    """Code is loaded from the cache, so no other user may be able to write there."""
    folder = Path(tempfile.gettempdir(), f"sut-cache-{os.getuid()}")
    if not folder.is_symlink():
        folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UserError(
            f"you have no home folder to write in, and {folder} is not yours alone. "
            "Set XDG_CACHE_HOME to a folder for the cache."
        )
    return folder
