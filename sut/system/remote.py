"""Files in object storage, through the path library that Orbax uses. This needs no JAX."""

import atexit
import hashlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from sut.errors import UserError, first_line
from sut.system.files import Location, drafting, is_remote, local_path
from sut.system.user_cache import user_cache

Details = dict[str, Any]  # Of a file or folder, as fsspec gives them.


def remote_path(url: Location) -> Any:
    """`file://` treats a local folder as a bucket, with no lock and no renaming."""
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each retry.
    from etils import epath  # type: ignore[import-untyped]

    # Or Etils would go through TensorFlow, if that is here. It may have made up its mind already.
    os.environ.setdefault("EPATH_USE_TF", "0")
    epath.gpath._is_tf_installed.cache_clear()
    path = epath.Path(os.fspath(url).removeprefix("file://"))
    with reaching(url):
        # gcsfs keeps a listing for ever, and reads an object only up to the size listed there.
        listings = _file_system(path).dircache
    listings.use_listings_cache = False
    listings.clear()
    return path


def _file_system(path: Any) -> Any:
    """The one of fsspec that Etils, and so Orbax, shares."""
    from etils.epath.backend import fsspec_backend  # type: ignore[import-untyped]

    return fsspec_backend.fs(path)


@contextmanager
def reaching(url: Location) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each storage library has its own kinds.
        cause = first_line(error)
        raise UserError(f"cannot use {url} ({cause}). Check it, and your credentials.") from error


def is_refusal(error: BaseException) -> bool:
    """Whether Cloud Storage answered with an error. gcsfs has a plain OSError for status 403."""
    from gcsfs.retry import HttpError  # type: ignore[import-untyped]

    return isinstance(error, HttpError) or str(error).startswith("Forbidden: ")


def exists(name: Location) -> bool:
    if not is_remote(name):
        return Path(name).exists()
    with reaching(name):
        return remote_path(name).exists()


def local_copy(name: Location) -> Path:
    """A local file or folder itself, or a copy of a remote one, kept until that changes."""
    if not is_remote(name):
        return local_path(name)
    source = remote_path(name)
    key = hashlib.sha256(os.fspath(name).encode()).hexdigest()[:16]
    with reaching(name):
        copy = user_cache() / "remote" / key / source.name
        _download(source, _file_system(source).info(os.fspath(source)), copy)
    return copy


def _download(source: Any, details: Details, copy: Path) -> None:
    if details["type"] == "directory":
        copy.mkdir(parents=True, exist_ok=True)
        parts = _listing(source)
        for old in copy.iterdir():
            if old.name not in parts and not old.name.startswith("."):  # Not another's draft.
                shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
        for name, part in parts.items():
            _download(source / name, part, copy / name)
        return
    time = details["mtime"]
    time = round(1e6 * (time.timestamp() if isinstance(time, datetime) else time)) * 1000
    if not copy.exists() or _version(copy) != (details["size"], time):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with drafting(copy) as draft:
            _file_system(source).get_file(os.fspath(source), os.fspath(draft))
            os.utime(draft, ns=(time, time))


def _listing(folder: Any) -> dict[str, Details]:
    """By name. The Cloud console makes an empty object for a folder, which is listed within it."""
    found = _file_system(folder).ls(os.fspath(folder), detail=True)
    itself = os.fspath(folder).removeprefix("gs://")
    named = {Path(x["name"]).name: x for x in found if x["name"].rstrip("/") != itself}
    return {
        name: _file_system(folder).info(os.path.realpath(x["name"])) if x.get("islink") else x
        for name, x in named.items()
        if name != ".."
    }


class Mirror:
    """A private local folder for the small files of a remote one. Objects cannot be appended to."""

    def __init__(self, url: Location) -> None:
        if re.match(
            r"gs://.*[][*?#]", os.fspath(url)
        ):  # Deleting by a pattern could hit another run.
            raise UserError(
                f"cannot keep a model in {url}: the storage libraries would take it for a pattern. "
                "Choose a name without [ ] * ? or #."
            )
        self.url, self.remote = os.fspath(url).rstrip("/"), remote_path(url)
        self.path = Path(tempfile.mkdtemp(prefix="sut-"))
        atexit.register(shutil.rmtree, self.path, ignore_errors=True)
        self._sent: dict[Path, tuple[int, int]] = {}

    def pull(self, but: str = "") -> None:
        """The files that lie directly in it."""
        with reaching(self.url):
            for name, part in _listing(self.remote).items() if self.remote.exists() else ():
                if name != but and part["type"] != "directory":
                    _download(self.remote / name, part, path := self.path / name)
                    self._sent[path] = _version(path)

    def push(self, last: str = "") -> None:
        """What is new or has changed."""
        files = (x for x in self.path.rglob("[!.]*") if x.is_file())
        with reaching(self.url):
            for path in sorted(files, key=lambda path: path.name == last):
                if self._sent.get(path) != (version := _version(path)):
                    target = self.remote / path.relative_to(self.path)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    _file_system(target).put_file(os.fspath(path), os.fspath(target))
                    self._sent[path] = version


def _version(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns
