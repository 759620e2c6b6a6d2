"""Opening the trained model that a user names."""

from sut.storage.export_folder import ExportFolder
from sut.storage.folder import ModelFolder
from sut.storage.markers import SHIPPED, find_marker
from sut.system.files import EXPORT_MARKER, Location

__all__ = ["SHIPPED", "open_folder"]


def open_folder(name: Location) -> ModelFolder:
    marker = find_marker(name)
    if marker and marker.name == EXPORT_MARKER:
        return ExportFolder(marker.folder)
    from sut.storage.run_folder import RunFolder  # Orbax is slow to import.

    return RunFolder(name)
