"""The truth table of each subformula, as a second target for training."""

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from sut.model import PADDING
from sut.model.extra_loss import ExtraLoss, ForwardPass, Mean, Update
from sut.tasks.logic.formulas import IDS, OPERATORS, TABLES, TOKENS, VARIABLES
from sut.tasks.logic.truth_tables import evaluate

# Those with an even number of true variables. Any five variables take all their values in them.
ASSIGNMENTS = [row for row in range(2 ** len(VARIABLES)) if row.bit_count() % 2 == 0]
_VALUES = np.array([[TABLES.get(token, 0) >> row & 1 for row in ASSIGNMENTS] for token in TOKENS])
HINT_BITS = len(ASSIGNMENTS)  # The features that are read as logits.
HINT_GAIN = 3  # Normed states start near ±1, which would be timid logits.


class HintLoss(ExtraLoss):
    def sums(self, forward: ForwardPass) -> Mean:
        return bit_cross_entropy(forward.stacks["encoder"].states, truth_tables(forward.source))

    def weight(self, update: Update) -> float:
        return self.config.hint_weight


def bit_cross_entropy(
    states: Float[Array, "batch length width"], bits: Int[Array, "batch length bits"]
) -> Mean:
    """With the first features of each state as logits. It needs no head."""
    given = bits != PADDING
    by_bit = optax.sigmoid_binary_cross_entropy(HINT_GAIN * states[..., : bits.shape[-1]], bits)
    return Mean(jnp.where(given, by_bit, 0).sum(), given.sum(dtype=float))


def truth_tables(source: Int[Array, "batch length"]) -> Int[Array, "batch length assignments"]:
    """At each operator of prefix notation, the values of its subformula. Elsewhere, `PADDING`."""
    tables = evaluate(source, _VALUES.astype(bool))
    is_operator = jnp.isin(source, jnp.array([IDS[name] for name in OPERATORS]))
    return jnp.where(is_operator[..., None], tables, PADDING)
