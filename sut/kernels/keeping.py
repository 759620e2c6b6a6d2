"""What the backward pass keeps of each step, and what it works out again."""

from collections.abc import Callable
from typing import Any

import jax

# A loop stores its own copy of each array that it keeps, even of a weight that was only cast.
_CHEAPER_TO_REDO = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}


def checkpointed(step: Callable[..., Any], remat: bool) -> Callable[..., Any]:
    """With `remat`, only the step's inputs are kept."""

    def keep(primitive: Any, *_: Any, **__: Any) -> bool:
        return not remat and primitive.name not in _CHEAPER_TO_REDO

    return jax.checkpoint(step, policy=keep, prevent_cse=False)
