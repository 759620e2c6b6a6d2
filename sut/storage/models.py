"""Finding the trained model that a user names."""

import os

from sut.storage.export_folder import ExportFolder
from sut.storage.folder import ModelFolder
from sut.storage.run_folder import RunFolder


def open_folder(name: str | os.PathLike[str]) -> ModelFolder:
    export = ExportFolder(name)
    return export if export.marker.exists() else RunFolder(name)
