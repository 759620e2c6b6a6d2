"""What every section of a config shares."""

import os
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from sut.system.files import is_remote


def absolute(path: str) -> str:
    """A run stores its config, and must find its data from any folder."""
    # Unlike Path.expanduser, this leaves `~name` as it is if there is no such user.
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111


def located(name: str) -> str:
    return name if is_remote(name) else absolute(name)


AbsolutePath = Annotated[str, AfterValidator(absolute)]
DataPath = Annotated[str, AfterValidator(located)]  # It may be in object storage.


class Section(BaseModel):
    """Typed settings with defaults, as a frozen pydantic model that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __hash__(self) -> int:
        # JAX hashes the settings of a module that it is given, and they may hold lists.
        return hash(type(self))
