"""What a block's sublayers share."""

from collections.abc import Collection
from typing import Any

from flax import nnx

from sut.model.part import ModelPart

# These parts of a sublayer report their own MACs.
_COUNTED_APART = ("router", "positions", "relative", "activation")


class Sublayer(ModelPart):
    """`config` is `model.attention` or `model.feed_forward`."""

    def __init__(
        self,
        width: int,
        config: Any,
        *,
        dropout: float = 0.0,
        dtype: str = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        self.width, self.config, self.dropout, self.dtype = width, config, dropout, dtype
        self.settings = config.settings_of(type(self))
        self.setup(rngs)

    def macs(self) -> int:
        return routed_macs(self, self.config.top_k, without=_COUNTED_APART)


def routed_macs(module: nnx.Module, top_k: int, without: Collection[str] = ()) -> int:
    """Each matrix multiplies one vector, but of a bank of experts only `top_k` matrices do."""
    total = 0
    for path, weight in nnx.to_flat_state(nnx.state(module, nnx.Param)):
        shape, size = weight.shape, weight.size
        if "experts" in weight.get_metadata().get("logical_axes", ())[:1]:
            shape, size = shape[1:], size // shape[0] * min(top_k, shape[0])
        if len(shape) > 1 and path[0] not in without:
            total += size
    return total
