"""The Sparse Universal Transformer. Importing this package does not import JAX."""

from sut.api import load, train
from sut.errors import ResourceError, UserError

__all__ = ["ResourceError", "UserError", "load", "train"]
__version__ = "0.3.0"
