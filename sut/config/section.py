"""The base of every config section, and how one of its keys is declared."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from sut.system.files import is_remote

Use = Literal["resume", "eval", "fine_tune"]  # The ways in which trained weights are used again.


class Condition(StrEnum):
    """Some keys may change only if one of these holds. `sut.storage.changes` tests them."""

    TIED = "if tied, without adapters"
    WEIGHTLESS_RULE = "to a rule without weights"
    RUNNING_TEXT = "if set before and after"
    NOT_EXPORTED = "unless exported"


Permission = bool | Condition


class Section(BaseModel):
    """Typed settings with defaults, as a frozen pydantic model that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __hash__(self) -> int:
        # JAX hashes the settings of a module that it is given, and they may hold lists.
        return hash(type(self))


def option(default: Any, description: str = "", **rules: Any) -> Any:
    """Declares a key. The rules are pydantic's limits, such as `gt=0`, and a `Permission` by `Use`.

    `eval=True` says that the key may change when a trained model is evaluated. For a use that it
    does not name, a key follows its section, and otherwise may not change.
    """
    may_change = {use: rules.pop(use) for use in get_args(Use) if use in rules}
    extra: dict[str, Any] = {"may_change": may_change}
    return Field(default, description=description, json_schema_extra=extra, **rules)


def absolute_path(path: str) -> str:
    """A run stores its config, and must find its data from any folder."""
    # Unlike Path.expanduser, this leaves `~name` as it is if there is no such user.
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111


def absolute_link(path: str) -> str:
    """As `absolute_path`, but its last part stays, even if that is a link."""
    return str(Path(absolute_path(str(Path(path).parent)), Path(path).name))


def absolute_path_or_url(name: str) -> str:
    """A suffix says how a file is read, and Hugging Face's cache links to files that have none."""
    if is_remote(name):
        return name
    real = Path(absolute_path(name))
    loses_suffix = Path(name).suffix and not real.suffix and not os.path.isdir(real)  # noqa: PTH112
    return absolute_link(name) if loses_suffix else str(real)


AbsolutePath = Annotated[str, AfterValidator(absolute_path)]
DataPath = Annotated[str, AfterValidator(absolute_path_or_url)]
