"""What a stack and the whole model return."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from sut.model.halting.rules import Halting
from sut.model.router import Usage

StatesByStep = Float[Array, "steps batch length width"]


class Choices(NamedTuple):
    """Each token's experts and gates, zero where it is not live. Unused, they cost nothing."""

    chosen: Int[Array, "steps batch length k"]
    gates: Float[Array, "steps batch length k"]


class Exits(NamedTuple):
    """Each token's output if it halted at each step, and the probability of halting there."""

    outputs: Float[Array, "steps batch length features"]
    probability: Float[Array, "steps batch length"]


class StackOutput(NamedTuple):
    states: Float[Array, "batch length width"]
    mask: Bool[Array, "batch length"]
    remaining: Float[Array, "steps batch length"]
    depth: Int[Array, "batch length"]  # The prelude and the coda do not count.
    # By router, with a leading axis for the steps that it served.
    usage: dict[str, Usage]
    routing: dict[str, Choices]
    cost: Float[Array, "batch length"] | None = None  # As the halting rule counts it.
    hidden_states: StatesByStep | None = None  # `h` after each step. A halted token keeps its last.
    exits: Exits | None = None  # For a halting rule that scores every step.
    end: Halting | None = None  # The loop's last state.


class ModelOutput(NamedTuple):
    logits: Float[Array, "batch targets choices"]  # A classifier has one target.
    stacks: dict[str, StackOutput]  # "encoder", "decoder" or both.
    exits: Exits | None = None  # Each step's logits, for a halting rule that scores every step.
