"""The three conditions under which sparse attention stays universal (Yun et al., 2020)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path

from sut.model.attention.connectivity import Masks, reachability

SEARCH_BUDGET = 200_000  # Enough to try every ordering that matters, up to 14 tokens.


class Condition(NamedTuple):
    holds: bool | None  # None where the search gave up.
    witness: str


def check(masks: Masks, causal: bool = False) -> dict[str, Any]:
    """Check masks that layers use in turn. If causal, a token need only reach later ones."""
    layers, unreachable = reachability(masks, causal)
    conditions = {
        "self_attention": attends_to_itself(masks),
        "chain": has_chain(masks.max(0)),
        "all_connected": (
            Condition(False, f"token {unreachable[0]} never hears from token {unreachable[1]}")
            if unreachable
            else Condition(True, f"after {layers} layer{'s' * (layers != 1)}")
        ),
    }
    return {
        "conditions": {name: condition._asdict() for name, condition in conditions.items()},
        "s": layers,
        "connections": masks.sum((1, 2)).tolist(),
    }


def attends_to_itself(masks: Masks) -> Condition:
    for mask, token in np.argwhere(~masks.diagonal(axis1=1, axis2=2)).tolist():
        return Condition(False, f"token {token} does not attend to itself in mask {mask}")
    return Condition(True, "in every mask")


def has_chain(links: Bool[np.ndarray, "queries keys"]) -> Condition:
    """Whether some ordering has each token attending to the one before: a Hamiltonian path."""
    if links.diagonal(-1).all():
        return Condition(True, "in their own order")
    leads_to = np.isfinite(shortest_path(csr_array(links.T), unweighted=True))
    for a, b in np.argwhere(~leads_to & ~leads_to.T).tolist():
        return Condition(False, f"no chain of attention joins tokens {a} and {b}")
    longest: list[int] = []
    for tried, chain in enumerate(_chains(links, np.flatnonzero(leads_to.all(1)).tolist())):
        if len(chain) == len(links):
            return Condition(True, f"in the order {' '.join(map(str, chain))}")
        longest = list(chain) if len(chain) > len(longest) else longest
        if tried == SEARCH_BUDGET:
            return Condition(None, f"the search gave up, at a chain of {len(longest)} tokens")
    missed = min(set(range(len(links))) - set(longest))
    return Condition(False, f"every ordering was tried, and the best leaves out token {missed}")


def _chains(links: Bool[np.ndarray, "queries keys"], starts: list[int]) -> Iterator[list[int]]:
    """Search depth first, and visit each set of tokens once for each last token."""
    # Tokens that few others attend to go first, before they are cut off.
    order = np.argsort(links.sum(0), kind="stable")
    followers = [order[column[order]].tolist() for column in links.T]
    chain: list[int] = []
    used, seen, choices = 0, set(), [iter(starts)]
    while choices:
        token = next((token for token in choices[-1] if not used >> token & 1), None)
        if token is None:
            choices.pop()
            used ^= 1 << chain.pop() if chain else 0
        elif (state := (used | 1 << token, token)) not in seen:
            seen.add(state)
            used = state[0]
            chain.append(token)
            choices.append(iter(followers[token]))
            yield chain
