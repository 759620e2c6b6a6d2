"""Local paths, and writing a file so that it is whole or unchanged. This needs no JAX."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sut.errors import UserError, quote

Location = str | os.PathLike[str]
RUN_MARKER, EXPORT_MARKER = "run.json", "export.json"


def is_remote(name: Location) -> bool:
    return isinstance(name, str) and name.startswith(("gs://", "file://"))


def location(name: Location) -> Location:
    """A local path, or the URL of a place in object storage."""
    return name if is_remote(name) else local_path(name)


def refuse_url(name: Location, origin: str = "") -> None:
    # A Path has already lost the second slash. One letter before the colon is a Windows drive.
    slashes = "//" if isinstance(name, str) else "/"
    if re.match(rf"\s*[A-Za-z][\w+.:-]+:{slashes}", text := os.fspath(name)):
        raise UserError(
            f"{origin}{quote(text)} is a URL that cannot be used here. Only runs, exports and data "
            "can be remote, with a string that begins gs://. Give a local path, such as the folder "
            "where the bucket is mounted."
        )


def local_path(name: Location) -> Path:
    refuse_url(name)
    if "\0" in os.fspath(name):
        raise UserError(f"{quote(os.fspath(name))} is not a path. Remove its null character.")
    # Unlike Path.expanduser, this leaves `~name` as it is if there is no such user.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def check_writable(path: Path) -> None:
    """Fails as `write_output` would, but changes nothing."""
    try:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Give the name of a file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise UserError(f"cannot write {path}: it is read-only. Choose another place.")
        if not _is_written_in_place(path):
            nearest = next(folder for folder in path.absolute().parents if folder.exists())
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise _unwritable(path, error) from error


def write_output(path: Path, content: bytes) -> None:
    """A file that the user asked for, with any folders that it needs."""
    try:
        if _is_written_in_place(path):
            path.write_bytes(content)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
    except OSError as error:
        raise _unwritable(path, error) from error


def replace_file(path: Path, content: bytes | Iterable[bytes]) -> None:
    """A kill or a full disk leaves either the old file or the new one."""
    with drafting(path) as draft, draft.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A place for a new file or folder, which takes the name `path` only if the block succeeds."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=_draft_prefix(path)) as scratch:
        yield (draft := Path(scratch, "draft"))
        draft.replace(path)


def delete_drafts(path: Path) -> None:
    """Those that a killed process left. Only the holder of a lock on `path` may do this."""
    for sibling in path.parent.iterdir():
        if sibling.name.startswith(_draft_prefix(path)):
            shutil.rmtree(sibling, ignore_errors=True)


def _draft_prefix(path: Path) -> str:
    return f".unfinished-{path.name[:50]}-"


def _is_written_in_place(path: Path) -> bool:
    """A link, a pipe or a device, such as /dev/stdout, must stay what it is."""
    return path.is_symlink() or (path.exists() and not path.is_file())


def _unwritable(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot write {path}: {error.strerror}. Choose another place.")
