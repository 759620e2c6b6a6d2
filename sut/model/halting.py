"""The weight-tied loop with stick-breaking halting, round any step function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.kernels import Kernels, Live, select_kernels
from sut.kernels.keeping import checkpointed
from sut.model.experts import dense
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
    h: Float[Array, "*tokens width"]
    s: Float[Array, "*tokens width"]
    settled: Float[Array, "*tokens width"]
    log_remaining: Float[Array, "*tokens"]


class HaltingHead(nnx.Module):
    """The logit of stopping: `z[1] − z[0]` with `z = gelu(h B + b) C`, plus a constant bias."""

    def __init__(self, width: int, *, bias: float = 0.0, rngs: nnx.Rngs) -> None:
        self.bias = bias
        self.hidden = nnx.Linear(width, width, rngs=rngs)
        small = jax.nn.initializers.normal(0.1 * width**-0.5)
        self.out = nnx.Linear(width, 2, use_bias=False, kernel_init=small, rngs=rngs)

    @jax.named_scope("halting_head")
    def __call__(
        self, h: Float[Array, "batch length width"], live: Live
    ) -> Float[Array, "batch length"]:
        z = live.map(lambda hidden: self.out(gelu(hidden)), dense(self.hidden, h, live))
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
        limits: Int[Array, "*#tokens"] | int | None = None,
    ) -> Looped:
        """With `remat`, the backward pass keeps each step's state alone and redoes the rest.

        `limits` gives tokens fewer steps than `steps`.
        """
        compact = kernels or select_kernels()
        least_remaining = jnp.log1p(-jnp.asarray(threshold, float))

        @jax.jit  # So that finding the shape of the records does not trace the step again.
        def work(
            number: Array, is_live: Array, was_live: Array, stick: _Stick, carry: PyTree
        ) -> tuple[Any, Any]:
            live = compact(is_live)
            h, carry, record = function(Step(number, stick.h, stick.s, live, was_live), carry)
            logit = self.head and self.head(h, live)
            return (live.update(_break_stick, stick, h, logit), carry), record

        def take_step(loop: tuple[Array, tuple[_Stick, PyTree]], number: Array) -> tuple[Any, Any]:
            was_live, state = loop
            log_remaining = state[0].log_remaining
            is_live = was_live & ~(log_remaining < least_remaining)  # A NaN must show.
            if limits is not None:
                is_live &= number < limits
            inputs = (number, is_live, was_live, *state)
            no_record = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, *inputs)[1])
            state, record = jax.lax.cond(
                compact(is_live).anyone(), lambda: work(*inputs), lambda: (state, no_record)
            )
            return (is_live, state), (
                jnp.where(is_live, jnp.exp(log_remaining), 0),
                is_live,
                record,
            )

        x = jnp.where(mask[..., None], x, 0)
        start = _Stick(x, x, jnp.zeros_like(x), jnp.zeros(mask.shape))
        (_, (end, _)), (remaining, is_live, records) = jax.lax.scan(
            checkpointed(take_step, remat), (mask, (start, carry)), jnp.arange(steps)
        )
        return Looped(end.s, remaining, is_live.sum(0), records)


def _break_stick(
    stick: _Stick, h: Float[Array, "rows width"], logit: Float[Array, " rows"] | None
) -> _Stick:
    h, remaining = h.astype(stick.h.dtype), jnp.exp(stick.log_remaining)
    if logit is None:
        return stick._replace(h=h, s=h)
    s = stick.settled + remaining[:, None] * h
    settled = stick.settled + (remaining * jax.nn.sigmoid(logit))[:, None] * h
    return _Stick(h, s, settled, stick.log_remaining + jax.nn.log_sigmoid(-logit))
