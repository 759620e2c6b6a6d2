"""Which folder a user means by the name of a model. This needs no JAX."""

from pathlib import Path
from typing import NamedTuple

from sut.defaults import SHIPPED_MODELS
from sut.errors import UserError, quote
from sut.system.files import EXPORT_MARKER, RUN_MARKER, Location, is_remote, local_path
from sut.system.remote import exists

SHIPPED = {name: Path(__file__).parents[1] / "pretrained" / name for name in SHIPPED_MODELS}


class Marker(NamedTuple):
    folder: Location
    name: str


def find_marker(name: Location) -> Marker | None:
    """A user's own model comes before a shipped one of the same name."""
    folder = name if is_remote(name) else local_path(name).absolute()
    markers = [Marker(folder, EXPORT_MARKER), Marker(folder, RUN_MARKER)]
    if name in SHIPPED:
        markers.append(Marker(SHIPPED[str(name)], EXPORT_MARKER))
    return next((x for x in markers if exists(f"{str(x.folder).rstrip('/')}/{x.name}")), None)


def not_a_model(name: Location) -> UserError:
    place = name if is_remote(name) else local_path(name).absolute()
    return UserError(
        f"{quote(str(place))} is not a run or an export. "
        f"Give the folder that `sut train` or `sut export` wrote, or {' or '.join(SHIPPED)}."
    )
