"""The weight-tied loop with halting, round any step function."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.config import ModelConfig
from sut.kernels import Kernels, Live, select_kernels
from sut.kernels.remat import repeat
from sut.model.halting.rules import Halting, HaltingRule, StickBreaking


class Step(NamedTuple):
    """What a step function is given."""

    number: Int[Array, ""]  # From 0.
    h: Float[Array, "batch length width"]  # Each token's own state.
    s: Float[Array, "batch length width"]  # Its output so far, which is what others should see.
    live: Live
    changed: Bool[Array, "batch length"]  # Tokens whose `s` is new since the last step began.


# `(step, carry) -> (new h, new carry, record)`. Only live tokens' `h` is used. As in
# `jax.lax.scan`, the carry goes to the next step and the records are stacked. Either may be None.
StepFunction = Callable[[Step, Any], tuple[Float[Array, "batch length width"], Any, Any]]
_Loop = tuple[Bool[Array, "batch length"], tuple[Halting, PyTree]]  # First, who was live last.


class Looped(NamedTuple):
    output: Float[Array, "batch length width"]
    remaining: Float[Array, "steps batch length"]  # At the start of each step; 0 where not live.
    depth: Int[Array, "batch length"]  # The steps at which each token was live.
    records: PyTree  # Zeros for the steps after the last token halted.
    s: Float[Array, "batch length width"] | None = None  # What other tokens saw last.


class HaltingLoop(nnx.Module):
    """Repeats a step until each token has halted.

    The rule is stick-breaking unless one is given. With neither, every token takes every step.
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
        *,
        steps: int,
        threshold: Float[Array, ""] | float = 0.999,
        carry: PyTree = None,
        kernels: Kernels | None = None,
        remat: bool = False,
        limits: Int[Array, "*#tokens"] | int | None = None,
        may_idle: bool = False,
        unroll: bool = False,
    ) -> Looped:
        """With `remat`, the backward pass keeps each step's state alone and redoes the rest.

        `limits` gives tokens fewer steps than `steps`. `may_idle` says that the function can
        run with no token live, and then records zeros, so that a GPU need not ask the host at each
        step. If it may also `unroll` the loop, its gradient is faster, and slower to compile.
        """
        compact = kernels or select_kernels()
        on_device = may_idle and compact(mask).skips_on_device
        least_remaining = jnp.log1p(-jnp.asarray(threshold, float))

        @jax.jit  # So that finding the shape of the records does not trace the step again.
        def work(
            number: Array, is_live: Array, was_live: Array, old: Halting, carry: PyTree
        ) -> tuple[Any, Any]:
            live = compact(is_live)
            h, carry, record = function(Step(number, old.h, old.s, live, was_live), carry)
            logit = self.head and self.head(h, live)
            return (live.update(self._halt, old, h, logit), carry), record

        def still_live(loop: _Loop, number: Array) -> Bool[Array, "batch length"]:
            was_live, (halting, _) = loop
            is_live = was_live & ~(halting.log_remaining < least_remaining)  # A NaN must show.
            return is_live if limits is None else is_live & (number < limits)

        def take_step(loop: _Loop, number: Array, asks: bool = False) -> tuple[_Loop, Any]:
            (was_live, state), is_live = loop, still_live(loop, number)
            remaining = jnp.where(is_live, jnp.exp(state[0].log_remaining), 0)
            inputs = (number, is_live, was_live, *state)
            if asks:
                no_record = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, *inputs)[1])
                state, record = jax.lax.cond(
                    compact(is_live).anyone(), lambda: work(*inputs), lambda: (state, no_record)
                )
            else:
                state, record = work(*inputs)
            return (is_live, state), (remaining, is_live, record)

        x = jnp.where(mask[..., None], x, 0)
        start = (mask, (Halting(x, x, jnp.zeros(mask.shape), self.rule.start(x)), carry))
        looped = compact(mask).repeat_while(
            lambda *now: still_live(*now).any(), take_step, start, steps, remat
        ) or repeat(
            partial(take_step, asks=not on_device), start, steps, remat, unroll and on_device
        )
        (_, (end, _)), (remaining, is_live, records) = looped
        return Looped(self.rule.output(end), remaining, is_live.sum(0), records, end.s)

    def _halt(self, old: Halting, h: Float[Array, "rows width"], logit: Any) -> Halting:
        return self.rule.checked("update", self.rule.update(old, h.astype(old.h.dtype), logit), old)


def has_weights(config: ModelConfig) -> bool:
    """Whether halting has any."""
    return bool(jax.tree.leaves(nnx.eval_shape(lambda: HaltingLoop.of(config, nnx.Rngs(0)))))
