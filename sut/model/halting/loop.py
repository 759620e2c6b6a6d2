"""The weight-tied loop with halting, around any step function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.config import ModelConfig
from sut.kernels import Kernels, Live, select_kernels
from sut.kernels.loops import Loop, Mask, Number
from sut.model.depth import Unrolling
from sut.model.halting.rules import Halting, HaltingRule, StickBreaking
from sut.model.halting.truncation import repeat_truncated


class Step(NamedTuple):
    """What a step function is given."""

    number: Int[Array, "*tokens"]  # From 0. Only in decoding does each token have its own.
    h: Float[Array, "batch length width"]  # Each token's own state.
    s: Float[Array, "batch length width"]  # Its output so far, which other tokens attend to.
    live: Live
    changed: Bool[Array, "batch length"]  # Tokens whose `s` is new since the last step began.


# `(step, carry) -> (new h, new carry, record)`. Only live tokens' `h` is used. As in
# `jax.lax.scan`, the carry goes to the next step and the records are stacked. Either may be None.
StepFunction = Callable[[Step, Any], tuple[Float[Array, "batch length width"], Any, Any]]


class Looped(NamedTuple):
    output: Float[Array, "batch length width"]
    remaining: Float[Array, "steps batch length"]  # At the start of each step; 0 where not live.
    depth: Int[Array, "batch length"]  # The number of steps that each token took.
    records: PyTree  # Zeros for the steps after the last token halted.
    s: Float[Array, "batch length width"]  # What other tokens attended to last.
    end: Halting | None = None  # From which a later pass can go on.


class _State(NamedTuple):
    halting: Halting
    depth: Int[Array, "batch length"]
    carry: PyTree


class HaltingLoop(nnx.Module):
    """Repeats a step until each token has halted.

    The rule is stick-breaking unless one is given. With no head and no rule, nothing halts.
    """

    def __init__(self, head: Any, rule: HaltingRule | None = None) -> None:
        default = HaltingRule if head is None else StickBreaking
        self.head, self.rule = head, rule or default(ModelConfig(), rngs=nnx.Rngs())

    @classmethod
    def of(cls, config: ModelConfig, rngs: nnx.Rngs) -> "HaltingLoop":
        if not config.halting:
            return cls(None)
        rule = config.part("halting_rule")(config, rngs=rngs)
        return cls(rule.make_head(rngs) if rule.has_head else None, rule)

    def __call__(
        self,
        function: StepFunction,
        x: Float[Array, "batch length width"],
        mask: Bool[Array, "batch length"],
        **options: Any,
    ) -> Looped:
        """`run` for any function, even one that would divide by zero if no token were live."""

        def guarded(step: Step, carry: PyTree) -> tuple[Any, Any, Any]:
            work = jax.jit(lambda: function(step, carry))
            nothing = jax.tree.map(jnp.zeros_like, work.eval_shape())
            return jax.lax.cond(step.live.anyone(), work, lambda: (nothing[0], carry, nothing[2]))

        return self.run(guarded, x, mask, **options)

    def run(
        self,
        function: StepFunction,
        x: Float[Array, "batch length width"],
        mask: Bool[Array, "batch length"],
        *,
        steps: int,
        threshold: Float[Array, ""] | float = 0.999,
        carry: PyTree = None,
        kernels: Kernels | None = None,
        remat: bool = False,
        limits: Int[Array, "*#tokens"] | int | None = None,
        unrolling: Unrolling | None = None,
    ) -> Looped:
        """For a function that does its work through `step.live`, which may have no live token.

        `limits` gives some tokens fewer steps, and `unrolling` gives one update fewer or a start.
        With `remat`, the backward pass keeps only each step's state, and redoes the rest.
        """
        live_of = kernels or select_kernels()
        max_depth = steps if limits is None else limits
        if unrolling:
            max_depth = jnp.minimum(max_depth, unrolling.steps)

        def live_mask(state: _State, _: Number) -> Mask:
            return mask & ~self.has_halted(state.halting, threshold) & (state.depth < max_depth)

        def take_step(state: _State, number: Number, is_live: Mask) -> tuple[_State, PyTree]:
            old, live, changed = state.halting, live_of(is_live), mask & (state.depth == number)
            h, carry, record = function(Step(number, old.h, old.s, live, changed), state.carry)
            new = self.advance(old, h, live)
            remaining = jnp.where(is_live, jnp.exp(old.log_remaining), 0)
            return _State(new, state.depth + is_live, carry), (remaining, record)

        halting = self.begin(jnp.where(mask[..., None], x, 0))
        if unrolling and unrolling.start:
            halting = unrolling.start.or_afresh(halting)
        start = _State(halting, jnp.zeros(mask.shape, int), carry)
        loop = Loop(take_step, live_mask, steps, remat)
        if unrolling and unrolling.truncates(steps):
            end, (remaining, records) = repeat_truncated(live_of(mask), loop, start, unrolling)
        else:
            end, (remaining, records) = live_of(mask).repeat(loop, start)
        output = self.rule.output(end.halting)
        return Looped(output, remaining, end.depth, records, end.halting.s, end.halting)

    def begin(self, x: Float[Array, "batch length width"]) -> Halting:
        return Halting(x, x, jnp.zeros(x.shape[:2]), self.rule.start(x))

    def advance(self, old: Halting, h: Float[Array, "batch length width"], live: Live) -> Halting:
        """Once a step has taken the live tokens to `h`."""
        return live.update(self._apply_rule, old, h, self.head and self.head(h, live))

    def has_halted(self, halting: Halting, threshold: Float[Array, ""] | float) -> Mask:
        """`remaining < 1 − threshold`. A NaN stays live, so that it shows."""
        return halting.log_remaining < jnp.log1p(-jnp.asarray(threshold, float))

    def _apply_rule(self, old: Halting, h: Float[Array, "rows width"], logit: Any) -> Halting:
        return self.rule.checked("update", self.rule.update(old, h.astype(old.h.dtype), logit), old)


def has_weights(config: ModelConfig) -> bool:
    """Whether the halting rule or its head has any weights."""
    return bool(jax.tree.leaves(nnx.eval_shape(lambda: HaltingLoop.of(config, nnx.Rngs(0)))))
