"""What the parts of a model share: routers, halting rules, norms, positions and the like."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PyTree

from sut.config import ModelConfig
from sut.config.registry import Part
from sut.errors import UserError

if TYPE_CHECKING:
    from sut.model.extra_loss import ForwardPass


class ModelPart(Part, nnx.Module):
    def setup(self, rngs: nnx.Rngs) -> None:
        """Make the part's weights, if it has any."""

    def state_sums(self, forward: "ForwardPass") -> PyTree:
        """What `update_state` needs: arrays, each a sum over this part of the batch."""
        return None

    def update_state(self, sums: Any) -> None:
        """Assign to the variables that are no `nnx.Param`. This is called once after each update.

        `sums` are the whole batch's `state_sums`. Without those, a router gets its `Usage`.
        """

    def macs(self) -> int:
        """For one token. By default, each of the part's matrices multiplies one vector."""
        return matrix_macs(self)

    def checked(self, method: str, found: PyTree, like: PyTree) -> PyTree:
        """A wrong shape would otherwise fail deep inside a back end, or broadcast in silence."""
        shapes, wanted = (jax.tree.map(lambda x: str(jnp.shape(x)), x) for x in (found, like))
        if jax.tree.flatten(shapes) != jax.tree.flatten(wanted):
            raise UserError(
                f"{type(self).__name__}.{method} gives the shapes {shapes}, where {wanted} is "
                "needed. Correct the method."
            )
        return found


class OptionalPart(ModelPart):
    """A part that a model may omit. Naming the base class of its kind omits it."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config, self.settings = config, config.settings_of(type(self))
        self.setup(rngs)

    @classmethod
    def chosen(cls, config: ModelConfig, key: str, rngs: nnx.Rngs) -> Any:
        """The part that `key` names, or None."""
        part = config.part(key)
        return None if part is cls else part(config, rngs=rngs)


def matrix_macs(module: nnx.Module | None) -> int:
    weights = jax.tree.leaves(module and nnx.state(module, nnx.Param))
    return sum(x.size for x in weights if x.ndim > 1)
