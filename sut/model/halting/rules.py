"""Halting rules: a token's output, when it halts, and the ponder cost of its steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from sut.config import Config, ModelConfig
from sut.config.part_settings import PonderNetSettings
from sut.model.halting.head import HaltingHead
from sut.model.part import ModelPart

Rows = Float[Array, "rows width"]
Logit = Float[Array, " rows"]
States = Float[Array, "batch length width"]
Remaining = Float[Array, "steps batch length"]  # At the start of each step; 0 where not live.
Depth = Int[Array, "batch length"]
Cost = Float[Array, "batch length"]
TINY = 1e-30  # Keeps a logarithm and its gradient finite.


class Halting(NamedTuple):
    """What the loop holds for each token."""

    h: Float[Array, "*tokens width"]  # Its own state, from which the next step starts.
    s: Float[Array, "*tokens width"]  # Its output so far, which other tokens attend to.
    log_remaining: Float[Array, "*tokens"]  # It is live while remaining ≥ 1 − threshold.
    memory: PyTree  # Whatever else the rule keeps.


class HaltingRule(ModelPart):
    """The base class never halts a token. A subclass gives `update`."""

    kind = "halting rule"
    needs = ("update",)
    has_head = True  # A rule with no head and no weights can be switched on in a trained model.
    scores_every_step = False  # Whether the loss is an expectation over the step of halting.

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        self.config, self.settings = config, config.settings_of(type(self))
        self.setup(rngs)

    def make_head(self, rngs: nnx.Rngs) -> nnx.Module:
        """The module whose call, on `(h, live)`, gives each token's logit for `update`."""
        config = self.config
        return HaltingHead(config.width, bias=config.halting_bias, dtype=config.dtype, rngs=rngs)

    def start(self, x: States) -> PyTree:
        """The first `memory`, with the axes batch and length first."""
        return None

    def update(self, old: Halting, h: Rows, logit: Logit | None) -> Halting:
        """The state after a step from `old.h` to `h`. Rows are live tokens, each independent."""
        return old._replace(h=h, s=h)

    def output(self, end: Halting) -> States:
        return end.s

    def cost(self, remaining: Remaining, depth: Depth) -> Cost:
        """What `loss.act_weight` weighs. By default, the expected depth."""
        return remaining.sum(0)


class StickBreaking(HaltingRule):
    """The paper's: each step takes the share `sigmoid(logit)` of the mass that remains."""

    def start(self, x: States) -> PyTree:
        return jnp.zeros_like(x)

    def update(self, old: Halting, h: Rows, logit: Logit | None) -> Halting:
        assert logit is not None
        settled, remaining = old.memory, jnp.exp(old.log_remaining)
        # s_l = Σ_{i<l} alpha_i h_i + (1 − Σ_{i<l} alpha_i) h_l
        s = settled + remaining[:, None] * h
        # alpha_l = sigmoid(logit_l) Π_{i<l} (1 − sigmoid(logit_i))
        settled += (remaining * jax.nn.sigmoid(logit))[:, None] * h
        return Halting(h, s, old.log_remaining + jax.nn.log_sigmoid(-logit), settled)


class AdaptiveComputationTime(StickBreaking):
    """Graves (2016): the values `sigmoid(logit)` add up until they pass the threshold.

    The last step takes the remainder `R` in place of its own, and the cost is `N + R`.
    """

    def update(self, old: Halting, h: Rows, logit: Logit | None) -> Halting:
        assert logit is not None
        settled, remaining = old.memory, jnp.exp(old.log_remaining)
        s = settled + remaining[:, None] * h
        p = jnp.minimum(jax.nn.sigmoid(logit), remaining)
        return Halting(h, s, jnp.log(jnp.maximum(remaining - p, TINY)), settled + p[:, None] * h)

    def cost(self, remaining: Remaining, depth: Depth) -> Cost:
        is_last = jnp.arange(1, len(remaining) + 1)[:, None, None] == depth[None]
        return depth + jnp.where(is_last, remaining, 0).sum(0)


class _Ponder(NamedTuple):
    settled: Float[Array, "*tokens width"]
    likeliest: Float[Array, "*tokens width"]  # The state of the likeliest step before the last.
    best: Float[Array, "*tokens"]  # Its probability.
    last: Float[Array, "*tokens"]  # The probability of the last step.


class PonderNet(StickBreaking):
    """Banino, Balaguer and Blundell (2021): stick-breaking gives each step a probability.

    Training takes the expectation of each step's own loss, and the cost is the KL divergence from a
    geometric prior. The paper samples a step at inference, and this takes the likeliest.
    """

    scores_every_step = True

    Settings = PonderNetSettings

    def start(self, x: States) -> PyTree:
        return _Ponder(super().start(x), x, jnp.zeros(x.shape[:2]), jnp.zeros(x.shape[:2]))

    def update(self, old: Halting, h: Rows, logit: Logit | None) -> Halting:
        assert logit is not None
        settled, likeliest, best, last = old.memory
        new = super().update(old._replace(memory=settled), h, logit)
        likeliest = jnp.where((last > best)[:, None], old.h, likeliest)
        p = jnp.exp(old.log_remaining) * jax.nn.sigmoid(logit)
        return new._replace(memory=_Ponder(new.memory, likeliest, jnp.maximum(best, last), p))

    def output(self, end: Halting) -> States:
        _, likeliest, best, last = end.memory
        return jnp.where((last + jnp.exp(end.log_remaining) > best)[..., None], end.h, likeliest)

    def cost(self, remaining: Remaining, depth: Depth) -> Cost:
        prior = halting_probability((1 - self.settings.prior) ** jnp.arange(len(remaining)))
        p = halting_probability(remaining)
        log_ratio = jnp.log(jnp.maximum(p, TINY)) - jnp.log(jnp.maximum(prior, TINY))[:, None, None]
        return (p * log_ratio).sum(0)


class Confidence(HaltingRule):
    """A token stops once its head gives its answer a chance of over `threshold` of being right.

    Doubt does not wear down with the steps, as a stick does, so the loop can run far longer than
    in training. The head is the early-exit classifier of Schuster et al. (2022), and the extra loss
    `correctness` trains it.
    """

    @classmethod
    def check(cls, config: Config) -> None:
        if config.model.halting and "correctness" not in config.loss.extra:
            raise ValueError(
                "model.halting_rule=confidence has a head that only one loss trains. "
                "Set loss.extra=correctness"
            )

    def update(self, old: Halting, h: Rows, logit: Logit | None) -> Halting:
        assert logit is not None
        return Halting(h, h, jax.nn.log_sigmoid(-logit), None)

    def cost(self, remaining: Remaining, depth: Depth) -> Cost:
        return depth.astype(float)  # It has no gradient, which would make the head overconfident.


class Convergence(HaltingRule):
    """A token stops once a step moves it by less than `1 − threshold` of its own norm."""

    has_head = False

    def update(self, old: Halting, h: Rows, logit: Logit | None) -> Halting:
        moved, size = (jnp.square(jax.lax.stop_gradient(x)).sum(-1) + TINY for x in (h - old.h, h))
        return Halting(h, h, jnp.minimum(0.5 * (jnp.log(moved) - jnp.log(size)), 0), None)

    def cost(self, remaining: Remaining, depth: Depth) -> Cost:
        return depth.astype(float)  # It has no gradient.


def halting_probability(
    remaining: Float[Array, " steps *tokens"],
) -> Float[Array, " steps *tokens"]:
    """The probability of halting at each step. A token's last step gets all that remains."""
    return remaining - jnp.concatenate([remaining[1:], jnp.zeros_like(remaining[:1])])
