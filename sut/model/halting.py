"""The weight-tied loop with stick-breaking halting, round any step function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels import Kernels, Live, select_kernels
from sut.model.gelu import gelu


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


class Looped(NamedTuple):
    output: Float[Array, "batch length width"]
    remaining: Float[Array, "steps batch length"]  # At the start of each step; 0 where not live.
    depth: Int[Array, "batch length"]  # The steps at which each token was live.
    records: PyTree  # Zeros for the steps after the last token halted.


class _Stick(NamedTuple):
    h: Float[Array, "batch length width"]
    s: Float[Array, "batch length width"]
    settled: Float[Array, "batch length width"]
    log_remaining: Float[Array, "batch length"]
    was_live: Bool[Array, "batch length"]


class HaltingHead(nnx.Module):
    """The logit of stopping: `z[1] − z[0]` with `z = gelu(h B + b) C`, plus a constant bias."""

    def __init__(self, width: int, *, bias: float = 0.0, rngs: nnx.Rngs) -> None:
        self.bias = bias
        self.hidden = nnx.Linear(width, width, rngs=rngs)
        small = jax.nn.initializers.normal(0.1 * width**-0.5)
        self.out = nnx.Linear(width, 2, use_bias=False, kernel_init=small, rngs=rngs)

    @jax.named_scope("halting_head")
    def __call__(self, h: Float[Array, "*tokens width"]) -> Float[Array, "*tokens"]:
        z = self.out(gelu(self.hidden(h)))
        return z[..., 1] - z[..., 0] + self.bias


class HaltingLoop(nnx.Module):
    """Repeats a step until each token has halted. Without a head, every token takes every step."""

    def __init__(self, head: HaltingHead | None) -> None:
        self.head = head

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
    ) -> Looped:
        """With `remat`, the backward pass keeps each step's state alone and redoes the rest."""
        compact = kernels or select_kernels()
        least_remaining = jnp.log1p(-jnp.asarray(threshold, float))

        @jax.jit  # So that finding the shape of the records does not trace the step again.
        def work(number: Array, is_live: Array, stick: _Stick, carry: PyTree) -> tuple[Any, Any]:
            live = compact(is_live)
            h, carry, record = function(Step(number, stick.h, stick.s, live, stick.was_live), carry)
            return (self._break_stick(stick, live.where(h, stick.h), live), carry), record

        def take_step(state: tuple[_Stick, PyTree], number: Array) -> tuple[Any, Any]:
            stick = state[0]
            is_live = stick.was_live & ~(stick.log_remaining < least_remaining)  # A NaN must show.
            no_record = jax.tree.map(
                jnp.zeros_like, jax.eval_shape(work, number, is_live, *state)[1]
            )
            state, record = jax.lax.cond(
                compact(is_live).anyone(),
                lambda: work(number, is_live, *state),
                lambda: (state, no_record),
            )
            return state, (jnp.where(is_live, jnp.exp(stick.log_remaining), 0), is_live, record)

        x = jnp.where(mask[..., None], x, 0)
        start = _Stick(x, x, jnp.zeros_like(x), jnp.zeros(mask.shape), mask)
        body = jax.checkpoint(take_step, prevent_cse=False) if remat else take_step
        (end, _), (remaining, is_live, records) = jax.lax.scan(
            body, (start, carry), jnp.arange(steps)
        )
        return Looped(end.s, remaining, is_live.sum(0), records)

    def _break_stick(
        self, stick: _Stick, h: Float[Array, "batch length width"], live: Live
    ) -> _Stick:
        if self.head is None:
            return stick._replace(h=h, s=h)
        logit = live.map(self.head, h)
        remaining = jnp.exp(stick.log_remaining)
        s = stick.settled + remaining[..., None] * h
        settled = stick.settled + (remaining * jax.nn.sigmoid(logit))[..., None] * h
        log_remaining = stick.log_remaining + jax.nn.log_sigmoid(-logit)
        # A halted token's `settled` is never read again, so only its output needs keeping.
        s, log_remaining = live.where((s, log_remaining), (stick.s, stick.log_remaining))
        return _Stick(h, s, settled, log_remaining, live.mask)
