"""Running on many devices and hosts. The model knows nothing of this."""

from sut.parallel.layout import Layout

__all__ = ["Layout"]
