"""What a compiled program returns of each token's steps, for a trace to be made from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sut.model import StackOutput, Usage
from sut.model.transformer import Ids, joined

NO_EXPERT = -1


class StackTrace(NamedTuple):
    tokens: list[str]  # After an encoder, a decoder's positions go by the token that each wrote.
    depths: Int[np.ndarray, " length"]
    remaining: Float[np.ndarray, "steps length"]  # At the start of each step; 0 once halted.
    # By router. `NO_EXPERT` and 0 where a token has halted.
    experts: dict[str, Int[np.ndarray, "steps length k"]]
    gates: dict[str, Float[np.ndarray, "steps length k"]]
    # `h` after each step, if it was asked for. A halted token keeps its last.
    hidden_states: Float[np.ndarray, "steps length width"] | None = None


# By stack and router, summed over all the inputs.
TotalUsage = dict[str, dict[str, Usage]]


class Recording(NamedTuple):
    """What a compiled program returns of one batch, by stack. Every array has rows first."""

    traces: dict[str, StackTrace]
    ids: dict[str, Any]
    usage: TotalUsage


def record(
    stacks: dict[str, StackOutput], source: Ids, target: Ids, hidden_states: bool = False
) -> Recording:
    written = target if "encoder" in stacks else joined(source, target)

    def in_first_row(x: Array) -> Array:  # Usage belongs to no one row, but results must.
        return jnp.zeros((len(source), *x.shape), x.dtype).at[0].set(x)

    usage = {name: jax.tree.map(in_first_row, stack.usage) for name, stack in stacks.items()}
    traces = {name: _by_row(stack, hidden_states) for name, stack in stacks.items()}
    return Recording(traces, {"encoder": source, "decoder": written}, usage)


def _by_row(stack: StackOutput, hidden_states: bool) -> Any:
    """A `StackTrace` whose arrays have a first axis of rows, and no tokens yet."""
    step = jnp.arange(len(stack.remaining))[None, :, None, None]
    experts, gates = {}, {}
    for name, choices in stack.routing.items():
        ran = step < stack.depth[:, None, :, None]
        if (layer := _layer(name)) is not None:
            ran &= step == layer
        experts[name] = jnp.where(ran, choices.chosen.swapaxes(0, 1), NO_EXPERT)
        gates[name] = jnp.where(ran, choices.gates.swapaxes(0, 1).astype(jnp.float32), 0)
    arrays: list[Any] = [stack.depth, stack.remaining.swapaxes(0, 1), experts, gates]
    if hidden_states and stack.hidden_states is not None:
        arrays.append(stack.hidden_states.swapaxes(0, 1))
    return StackTrace([], *arrays)


def _layer(router: str) -> int | None:
    """The one step that a router serves, as `2/feed_forward` of an untied model does.

    The prelude and the coda, which every token passes once, are shown at the first step.
    """
    block = router.rpartition("/")[0]
    if block.startswith(("prelude", "coda")):
        return 0
    return int(block) if block.isdecimal() else None
