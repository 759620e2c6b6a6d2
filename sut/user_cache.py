"""Where prepared data, compiled programs and the native library are kept."""

import os
from pathlib import Path


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sut").expanduser()
