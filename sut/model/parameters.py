"""Parameters that say how they are sharded and optimised."""

from typing import Any, Literal, get_args

from flax import nnx
from jaxtyping import Array, Float

from sut.model.token_adapters import FactorsByStep, NeedsOneStepError

# A "hidden" matrix takes weight decay and Muon. One that gives "logits" takes weight decay alone.
Role = Literal["hidden", "logits", "other"]
# The logical name of each axis. `sut.parallel.partitioner` maps these to the axes of a mesh.
Axes = tuple[str | None, ...]
# What one step's adapter adds to a layer's kernel. `sut.model.adapters` gives a layer these.
LowRankFactors = tuple[Float[Array, "*experts inputs rank"], Float[Array, "*experts rank outputs"]]


def parameter(value: Float[Array, "..."], axes: Axes = (), role: Role = "other") -> nnx.Param:
    """A plain `nnx.Param` is one with no named axes and the role "other"."""
    if axes and len(axes) != value.ndim:
        raise ValueError(f"the axes {axes} do not fit a parameter of shape {value.shape}")
    if role not in get_args(Role) or (role == "hidden" and value.ndim < 2):
        raise ValueError(f"a parameter of shape {value.shape} cannot have the role {role!r}")
    return nnx.Param(value, logical_axes=axes, role=role)


class Linear(nnx.Linear):
    low_rank: LowRankFactors | FactorsByStep | None = None
    packed: Any = None  # The kernel again, for decoding. `sut.model.packing` gives a layer this.

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:  # type: ignore[override]
        if isinstance(self.low_rank, FactorsByStep):
            raise NeedsOneStepError
        y = super().__call__(x)
        if self.low_rank is None:
            return y
        down, up = (w.astype(y.dtype) for w in self.low_rank)
        return y + x.astype(y.dtype) @ down @ up


def linear(
    inputs: int, outputs: int, *, role: Role = "hidden", rngs: nnx.Rngs, **options: Any
) -> Linear:
    """An `nnx.Linear` whose kernel has axes and a role."""
    layer = Linear(inputs, outputs, rngs=rngs, **options)
    layer.kernel = parameter(layer.kernel[...], ("inputs", "outputs"), role)
    return layer


def embedding(size: int, width: int, *, rngs: nnx.Rngs) -> nnx.Embed:
    layer = nnx.Embed(size, width, embedding_init=nnx.initializers.normal(width**-0.5), rngs=rngs)
    layer.embedding = parameter(layer.embedding[...], ("vocabulary", "features"))
    return layer
