"""Input injection and step embeddings: what a step gets besides its state."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config.part_settings import LearnedStepsSettings
from sut.kernels import Live
from sut.model.attention.patterns import Layer
from sut.model.part import OptionalPart

States = Float[Array, "batch length width"]
Rows = Float[Array, "rows width"]
Vector = Float[Array, " width"]


class Injection(OptionalPart):
    """Mixes the stack's input into the state before each step but the first."""

    kind = "injection"
    needs = ("__call__",)

    def __call__(self, h: Rows, x: Rows) -> Rows:
        raise NotImplementedError

    def apply(self, h: States, x: States, live: Live, step: Layer = 1) -> States:
        """At step 0 the state is the input already, and stays as it is."""

        def inject(h: Rows, x: Rows, is_later: Bool[Array, " rows"]) -> Rows:
            return jnp.where(is_later[:, None], self.checked("__call__", self(h, x), h), h)

        return live.update(inject, h, x, jnp.broadcast_to(step > 0, live.mask.shape))


class AddedInput(Injection):
    """`h ← block(h + x)` (Yang et al., 2024)."""

    def __call__(self, h: Rows, x: Rows) -> Rows:
        return h + x


class StepEmbedding(OptionalPart):
    """A vector that is added to each live token before a step."""

    kind = "step embedding"
    needs = ("__call__",)

    def __call__(self, step: Int[Array, ""]) -> Vector:
        """Steps count from 0."""
        raise NotImplementedError

    def apply(self, h: States, live: Live, step: Layer) -> States:
        def at(step: Int[Array, ""]) -> Vector:
            return self.checked("__call__", self(step), jax.ShapeDtypeStruct(h.shape[2:], h.dtype))

        if jnp.ndim(step):
            return live.update(jnp.add, h, jax.vmap(at)(jnp.arange(self.config.steps))[step])
        vector = at(jnp.asarray(step))
        return live.update(lambda h: h + vector[None], h)

    def macs(self) -> int:
        """All tokens share the one vector."""
        return 0


class SinusoidalSteps(StepEmbedding):
    """The Universal Transformer's, which counts steps from 1 (Dehghani et al., 2019)."""

    def __call__(self, step: Int[Array, ""]) -> Vector:
        return sinusoids(step[None] + 1, self.config.width)[0]


class LearnedSteps(StepEmbedding):
    """A vector for each step, which starts at zero. Steps past the table share its last."""

    Settings = LearnedStepsSettings

    def setup(self, rngs: nnx.Rngs) -> None:
        self.table = nnx.Param(jnp.zeros((self.settings.size, self.config.width)))

    def __call__(self, step: Int[Array, ""]) -> Vector:
        scale = self.config.width**0.5  # As for tokens, so that the two learn at one pace.
        return self.table[...][jnp.minimum(step, self.settings.size - 1)] * scale


def sinusoids(positions: Int[Array, " length"], width: int) -> Float[Array, "length width"]:
    frequency = 10_000 ** -(jnp.arange(0, width, 2, dtype=float) / width)
    angle = jnp.outer(positions.astype(float), frequency)
    waves = jnp.stack([jnp.sin(angle), jnp.cos(angle)], axis=-1)
    return waves.reshape(len(positions), -1)[:, :width]
