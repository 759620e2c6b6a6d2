"""Reading users' text files."""

from pathlib import Path

from sut.errors import UserError


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ending turned into `\\n`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from error
