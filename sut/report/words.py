"""Which words take the most steps, and which the fewest."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from sut.inference.recording import StackTrace

LISTED_WORDS = 10  # At each end.
_MIN_COUNT = 3
_SPACE = "▁"
_RARITY_PENALTY = 5  # Added to each count when ranking, so that a rare word does not lead by luck.


def words_by_depth(stacks: Sequence[StackTrace]) -> list[dict[str, Any]]:
    """Deepest first. A word's depth is the mean over its tokens and its occurrences."""
    has_pieces = any(token.startswith(_SPACE) for stack in stacks for token in stack.tokens)
    depths = defaultdict(list)
    for stack in stacks:
        each_token = zip(stack.tokens, stack.depths.tolist(), strict=True)
        for word, depth in _joined(stack) if has_pieces else each_token:
            depths[word].append(depth)
    usual = np.concatenate([stack.depths for stack in stacks]).mean()
    words: list[dict[str, Any]] = [
        {"word": word, "count": len(found), "mean": float(np.mean(found))}
        for word, found in depths.items()
        if word and len(found) >= _MIN_COUNT
    ]
    words.sort(key=lambda x: (usual - x["mean"]) * x["count"] / (x["count"] + _RARITY_PENALTY))
    del words[LISTED_WORDS:-LISTED_WORDS]
    return sorted(words, key=lambda x: -x["mean"])


def _joined(stack: StackTrace) -> Iterator[tuple[str, float]]:
    """A piece of letters or digits continues one that ends in them."""
    continues = (re.search(r"\w$", a) and re.match(r"\w", b) for a, b in pairwise(stack.tokens))
    numbers = list(accumulate((not x for x in continues), initial=0))
    for _, group in groupby(range(len(stack.tokens)), numbers.__getitem__):
        places = list(group)
        word = "".join(stack.tokens[place] for place in places)
        yield word.lstrip(_SPACE), float(stack.depths[places].mean())
