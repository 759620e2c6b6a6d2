"""Finding the trained model that a user names."""

import os
from pathlib import Path

from sut.storage.export_folder import ExportFolder
from sut.storage.folder import ModelFolder
from sut.storage.run_folder import RunFolder

SHIPPED = {"logic-pretrained": Path(__file__).parents[1] / "pretrained" / "logic-pretrained"}


def open_folder(name: str | os.PathLike[str]) -> ModelFolder:
    """A user's own model comes before a shipped one of the same name."""
    export, run = ExportFolder(name), RunFolder(name)
    if export.marker.exists():
        return export
    if name in SHIPPED and not run.marker.exists():
        return ExportFolder(SHIPPED[str(name)])
    return run
