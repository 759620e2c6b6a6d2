"""The Sparse Universal Transformer. Importing this package does not import JAX."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING

from sut.errors import UserError

if TYPE_CHECKING:
    from sut.inference.trained import TrainedModel

__all__ = ["UserError", "load"]
__version__ = "0.1.0"


def load(run: str | PathLike[str], overrides: Sequence[str] = ()) -> "TrainedModel":
    """Open a trained model. `overrides` are `KEY=VALUE` strings, as on the command line."""
    from sut.inference.trained import TrainedModel

    return TrainedModel.open(run, overrides)
