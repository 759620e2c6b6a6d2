"""Random pairs with the distribution of the published ones."""

from collections.abc import Sequence
from random import Random

from sut.tasks.logic.formulas import (
    ALWAYS,
    TABLES,
    VARIABLES,
    VARIABLES_PER_PAIR,
    Formula,
    Pair,
    relation,
)

BUDGET = 12
BRANCH_PROBABILITY = 4 / 9
NEGATE_PROBABILITY = 1 / 3


def generate_pairs(draws: int, seed: int) -> list[Pair]:
    """The distinct pairs among `draws` random ones, shuffled."""
    rng = Random(seed)
    drawn = {}
    for _ in range(draws):
        names = rng.sample(VARIABLES, VARIABLES_PER_PAIR)
        left, right = _contingent(rng, names), _contingent(rng, names)
        drawn[left.text, right.text] = Pair(relation(left, right), left, right)
    pairs = list(drawn.values())
    rng.shuffle(pairs)  # Short pairs are drawn often, so they crowd the start of the list.
    return pairs


def _contingent(rng: Random, names: Sequence[str]) -> Formula:
    """A formula that is neither always true nor always false."""
    while True:
        text, table = _grow(rng, names, BUDGET)
        if table not in (0, ALWAYS):
            return Formula(text, table)


def _grow(rng: Random, names: Sequence[str], budget: int) -> tuple[str, int]:
    if budget >= 2 and rng.random() < BRANCH_PROBABILITY:
        (x, x_table), (y, y_table) = _grow(rng, names, budget // 2), _grow(rng, names, budget // 2)
        if rng.random() < 0.5:
            text, table = f"( {x} ( and {y} ) )", x_table & y_table
        else:
            text, table = f"( {x} ( or {y} ) )", x_table | y_table
    else:
        text = rng.choice(names)
        table = TABLES[text]
    if rng.random() < NEGATE_PROBABILITY:
        return f"( not {text} )", table ^ ALWAYS
    return text, table
