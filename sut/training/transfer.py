"""Which weights of a trained model go where in a new one, and what to say of that."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase

import jax.numpy as jnp
from jaxtyping import Array

from sut.errors import UserError
from sut.model import Transformer
from sut.model.weights import Weights, parameters_of, weights_of

_OTHER_STACK = {"encoder": "decoder", "decoder": "encoder"}
_TABLES = ("embedding.embedding", "output_embedding.embedding")
# The last layer of each part that adds to what the loaded weights compute. From zero, it adds none.
_START_AT_ZERO = (
    "segments.embedding",
    "*.loop.head.out.kernel",
    "*_attention.out.kernel",
    "*.feed_forward*.down.kernel",
)
_MAX_GROUPS = 6


class Transfer:
    """The first `tokens` ids and `classes` labels mean the same to both models.

    `tokens` is None if the vocabulary is the same, and `classes` if the labels are.
    """

    def __init__(
        self, old: Transformer, new: Transformer, tokens: int | None, classes: int | None
    ) -> None:
        self.old, self._new, self._parameters = weights_of(old), weights_of(new), parameters_of(new)
        self._stacks, self._classes = old.config.stacks, classes
        self._tokens = old.symbols.size if tokens is None else tokens
        self._has_new_tokens = tokens is not None
        self._sources = {name: x for name in self._new if (x := self._source(name))}
        for name, source in self._sources.items():
            there, here = self.old[source].shape, self._new[name].shape
            if there != here and not self._may_resize(name, there, here):
                raise UserError(f"its {source} has the shape {there}, not {here}")
        if not any(name.partition(".")[0] in _OTHER_STACK for name in self._sources):
            raise UserError("it has none of this model's blocks")

    def __call__(self, fresh: Weights, old: Weights) -> Weights:
        """The new model's weights, from its usual first ones and those of the trained model."""
        weights = dict(fresh)
        for name, x in fresh.items():
            if name in self._sources:
                weights[name] = self._fitted(name, old[self._sources[name]], x).astype(x.dtype)
            elif any(fnmatchcase(name, pattern) for pattern in _START_AT_ZERO):
                weights[name] = jnp.zeros_like(x)
        return weights

    def amount(self) -> str:
        """How many of the new model's parameters are loaded."""
        sizes = {name: x.size for name, x in self._parameters.items()}
        sources = {name: self.old[x].size for name, x in self._sources.items() if name in sizes}
        loaded, total = sum(min(n, sizes[name]) for name, n in sources.items()), sum(sizes.values())
        return f"all {total:,}" if loaded == total else f"{loaded:,} of {total:,}"

    def details(self) -> Iterator[str]:
        """Nothing, if each weight is the one of the same name."""
        sources = self._sources
        moved = {(_top(x), _top(name)) for name, x in sources.items() if x != name}
        resized = [x for x in sources if self._new[x].shape != self.old[sources[x]].shape]
        lines = {
            "copied": ", ".join(f"{source} to {name}" for source, name in sorted(moved)),
            "resized": _groups(resized, self._new),
            "left out": _groups(self.old.keys() - sources.values(), self.old),
            "made new": _groups(self._new.keys() - sources.keys(), self._new),
        }
        if any(lines.values()):
            lines = {"loaded": _groups(sources, self._new)} | lines
        return (f"  {what}: {text}" for what, text in lines.items() if text)

    def _source(self, name: str) -> str | None:
        top = _top(name)
        if top in _OTHER_STACK and top not in self._stacks:
            name = name.replace(top, _OTHER_STACK[top], 1)
        if name in _TABLES and name not in self.old:  # The output layer was tied.
            return _TABLES[0]
        return name if name in self.old and (top != "classifier" or self._classes != 0) else None

    def _may_resize(self, name: str, there: tuple[int, ...], here: tuple[int, ...]) -> bool:
        if name in _TABLES:
            return there[1:] == here[1:]
        if _top(name) == "classifier":
            return bool(self._classes) and there[:-1] == here[:-1]
        # The steps come first. A lower rank would change the model in no useful way.
        return ".adapters." in name and all(map(int.__le__, there[1:], here[1:]))

    def _fitted(self, name: str, old: Array, fresh: Array) -> Array:
        if name in _TABLES and (self._has_new_tokens or old.shape != fresh.shape):
            return _extended(old[: self._tokens], len(fresh))
        if old.shape == fresh.shape:
            return old
        if _top(name) == "classifier":
            return _extended(old.T, fresh.shape[-1]).T
        corner = tuple(map(slice, map(min, old.shape, fresh.shape)))
        return fresh.at[corner].set(old[corner])


def _extended(rows: Array, count: int) -> Array:
    """A new row is the mean of the old ones, so its logit never beats the best of theirs."""
    mean = jnp.broadcast_to(rows.mean(0), (max(count - len(rows), 0), *rows.shape[1:]))
    return jnp.concatenate([rows[:count], mean])


def _groups(names: Collection[str], everything: Mapping[str, object]) -> str:
    """The largest modules that hold only these weights. Many of a kind are one pattern."""
    mixed = {module for name in everything if name not in names for module in _modules(name)}
    whole = {next(x for x in _modules(name) if x not in mixed) for name in names}
    patterns = {module: re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module) for module in whole}
    counts = Counter(patterns.values())
    groups = sorted({f"{x} ({counts[x]})" if counts[x] > 2 else m for m, x in patterns.items()})
    more = f" and {len(groups) - _MAX_GROUPS} more" * (len(groups) > _MAX_GROUPS)
    return ", ".join(groups[:_MAX_GROUPS]) + more


def _modules(name: str) -> list[str]:
    """From the outermost that holds a weight, to the weight itself."""
    words = name.split(".")
    return [".".join(words[: depth + 1]) for depth in range(len(words))]


def _top(name: str) -> str:
    return name.partition(".")[0]
