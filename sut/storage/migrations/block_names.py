"""Format 1 called a stack's prelude `opening`, and its coda `closing`.

These names are in the keys of the weights, of the optimiser's state, and of the metrics that a
checkpoint holds: `encoder.opening.0.feed_forward.up.kernel`, `load/encoder/opening0/feed_forward`.
"""

import re
from collections.abc import Mapping

import jax
from jaxtyping import PyTree

_NEW_NAMES = {"opening": "prelude", "closing": "coda"}
_OLD_NAMES = {new: old for old, new in _NEW_NAMES.items()}
_AFTER_A_STACK = re.compile(r"(?<=\b(?:en|de)coder[./])[a-z]+(?=\.?\d)")


def from_format_1(tree: PyTree) -> PyTree:
    return _renamed(tree, _NEW_NAMES)


def to_format_1(tree: PyTree) -> PyTree:
    """Orbax must be asked for each array by the name that it was stored under."""
    return _renamed(tree, _OLD_NAMES)


def _renamed(tree: PyTree, names: Mapping[str, str]) -> PyTree:
    def rename(key: object) -> object:
        if not isinstance(key, str):
            return key
        return _AFTER_A_STACK.sub(lambda word: names.get(word[0], word[0]), key)

    def visit(node: PyTree) -> PyTree:
        if not isinstance(node, dict):
            return node
        return {rename(key): _renamed(value, names) for key, value in node.items()}

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, dict))
