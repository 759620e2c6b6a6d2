"""Summaries of many traces: how deep tokens go, and which experts they choose."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int, Shaped

from sut.inference.recording import NO_EXPERT
from sut.inference.tracing import Trace
from sut.model import Usage

PARTICULAR_TOKENS = 5
MAX_LISTED_TOKENS = 20  # With those that tie with the last of them. Further ties are only counted.
# Added to each token's count when ranking, so that one seen twice does not come first by luck.
_RARITY_PENALTY = 20
_MAX_LEVELS = 16  # Of a task's own difficulty. More are put into groups, as lengths are.
_GROUPS = 12


class Pool(NamedTuple):
    """The tokens that one stack saw in all the traces, end to end."""

    vocabulary: list[str]
    token: Int[np.ndarray, " tokens"]  # Places in `vocabulary`.
    example: Int[np.ndarray, " tokens"]
    difficulty: Float[np.ndarray, " tokens"]  # Of the token's example.
    depth: Int[np.ndarray, " tokens"]
    experts: dict[str, Int[np.ndarray, "steps tokens k"]]
    gates: dict[str, Float[np.ndarray, "steps tokens k"]]

    @classmethod
    def of(
        cls, traces: Sequence[Trace], stack: str, difficulty: Float[np.ndarray, " examples"]
    ) -> Self:
        parts = [trace.stacks[stack] for trace in traces]
        places: dict[str, int] = {}
        token = [places.setdefault(text, len(places)) for part in parts for text in part.tokens]
        example = np.repeat(np.arange(len(parts)), [len(part.tokens) for part in parts])
        routers = parts[0].experts
        experts = {x: np.concatenate([part.experts[x] for part in parts], axis=1) for x in routers}
        gates = {x: np.concatenate([part.gates[x] for part in parts], axis=1) for x in routers}
        depth = np.concatenate([part.depths for part in parts])
        by_token = (np.array(token), example, difficulty[example], depth)
        return cls(list(places), *by_token, experts, gates)


def grouped(
    values: Float[np.ndarray, " examples"], keep_few: bool
) -> Float[np.ndarray, " examples"]:
    """The middle of each value's group. With `keep_few`, a few distinct values stay as they are."""
    if keep_few and len(np.unique(values)) <= _MAX_LEVELS:
        return values
    # The rare highest values join the last group, which would otherwise leave most groups empty.
    values = np.minimum(values, np.quantile(values, 0.99, method="higher"))
    if values.dtype.kind == "f":
        width = np.ptp(values) / _GROUPS or 1
        return (values // width + 0.5) * width
    width = -(-(np.ptp(values) + 1) // _GROUPS)
    return values // width * width + (width - 1) / 2


def summarise_depth(pool: Pool, token_types: Mapping[str, str], steps: int) -> dict[str, Any]:
    example_depth = np.bincount(pool.example, pool.depth) / np.bincount(pool.example)
    types = np.array([_token_type(token_types, token) for token in pool.vocabulary])[pool.token]
    by_difficulty = []
    for level in np.unique(pool.difficulty):
        here = pool.difficulty == level
        examples = example_depth[np.unique(pool.example[here])]
        by_difficulty.append(
            {"difficulty": level.item(), "examples": len(examples)}
            | _spread(pool.depth[here], examples)
        )
    by_type = {name: pool.depth[types == name] for name in [*token_types, "other"] if name in types}
    return {
        "tokens": len(pool.depth),
        "mean": float(pool.depth.mean()),
        "live_share": [float((pool.depth > step).mean()) for step in range(steps)],
        "by_difficulty": by_difficulty,
        "by_token_type": [
            {"type": name, "tokens": len(depths)} | _spread(depths, depths)
            for name, depths in by_type.items()
        ],
    }


def summarise_router(pool: Pool, router: str, usage: Usage) -> dict[str, Any]:
    chosen, experts = pool.experts[router], usage.load.shape[-1]
    step, place, slot = np.nonzero(chosen != NO_EXPERT)
    expert = chosen[step, place, slot]
    levels, level = np.unique(pool.difficulty, return_inverse=True)

    def count(group: Int[np.ndarray, " choices"], groups: int) -> Int[np.ndarray, "groups experts"]:
        return np.bincount(group * experts + expert, minlength=groups * experts).reshape(groups, -1)

    by_step, gates = count(step, len(chosen)), np.zeros((len(pool.vocabulary), experts))
    np.add.at(gates, (pool.token[place], expert), pool.gates[router][step, place, slot])
    steps = np.bincount(pool.token, (chosen != NO_EXPERT).any(2).sum(0)).astype(int)
    particular = [_particular_tokens(column, steps, pool.vocabulary) for column in gates.T]
    return {
        "experts": experts,
        "top_k": chosen.shape[2],
        "load": _shares(by_step.sum(0, keepdims=True))[0],
        "load_by_step": _shares(by_step),
        "difficulties": levels.tolist(),
        "load_by_difficulty": _shares(count(level[place], len(levels))),
        "dead": np.flatnonzero(by_step.sum(0) == 0).tolist(),
        "mutual_information": mutual_information(usage),
        "most_information": float(np.log(experts)),
        "particular_tokens": [tokens[:MAX_LISTED_TOKENS] for tokens in particular],
        "unlisted_ties": [len(tokens[MAX_LISTED_TOKENS:]) for tokens in particular],
    }


def mutual_information(usage: Usage) -> float:
    """`H(e) − H(e|x)` in nats: the negative of the MIM loss."""
    tokens = float(usage.tokens.sum())
    p = np.asarray(usage.probability).sum(0) / tokens
    return float(-(p[p > 0] * np.log(p[p > 0])).sum() - usage.entropy.sum() / tokens)


def _token_type(patterns: Mapping[str, str], token: str) -> str:
    matching = (name for name, x in patterns.items() if re.fullmatch(x, token, re.DOTALL))
    return next(matching, "other")


def _spread(depths: Int[np.ndarray, " tokens"], units: Shaped[np.ndarray, " units"]) -> dict:
    low, high = np.quantile(units, [0.1, 0.9]).tolist()
    return {"mean": float(depths.mean()), "low": low, "high": high}


def _shares(counts: Int[np.ndarray, "groups experts"]) -> list[list[float]]:
    """A group with no choices has only zeros."""
    return (counts / np.maximum(counts.sum(1, keepdims=True), 1)).tolist()


def _particular_tokens(
    gates: Float[np.ndarray, " vocabulary"], steps: Int[np.ndarray, " vocabulary"], names: list[str]
) -> list[dict[str, Any]]:
    """Those with the greatest mean gate for one expert, and any that tie with the last."""
    excess = (gates - gates.sum() / max(steps.sum(), 1) * steps) / (steps + _RARITY_PENALTY)
    ranked = [n for n in np.argsort(-excess, kind="stable") if excess[n] > 1e-6]
    share = gates / np.maximum(steps, 1)
    best, shown = ranked[:PARTICULAR_TOKENS], np.rint(100 * share)
    best += [n for n in ranked[PARTICULAR_TOKENS:] if shown[n] == shown[best[-1]]]
    return [{"token": names[n], "share": float(share[n]), "steps": int(steps[n])} for n in best]
