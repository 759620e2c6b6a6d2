"""The halting head, which gives each token's logit of halting."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from sut.kernels import Live
from sut.model.activations import gelu
from sut.model.experts import dense
from sut.model.parameters import linear


class HaltingHead(nnx.Module):
    """The logit of stopping: `z[1] − z[0]` with `z = gelu(h B + b) C`, plus a constant bias."""

    def __init__(
        self, width: int, *, bias: float = 0.0, dtype: str = "float32", rngs: nnx.Rngs
    ) -> None:
        self.bias = bias
        self.hidden = linear(width, width, dtype=dtype, rngs=rngs)
        small = jax.nn.initializers.normal(0.1 * width**-0.5)
        self.out = linear(width, 2, role="logits", use_bias=False, kernel_init=small, rngs=rngs)

    @jax.named_scope("halting_head")
    def __call__(
        self, h: Float[Array, "batch length width"], live: Live
    ) -> Float[Array, "batch length"]:
        go_on, stop = self.out.kernel[...].T

        def stop_logit(hidden: Float[Array, "rows width"]) -> Float[Array, " rows"]:
            x = gelu(hidden.astype(float))
            return x @ stop - x @ go_on + self.bias

        return live.map(stop_logit, dense(self.hidden, h, live))
