"""Adapters for a pass whose tokens are at different steps, each of which needs its own.

A step's low-rank factors become an expert that the token chooses. A function of rows that reads a
weight with an offset gets each token's own offset as one more input.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from sut.kernels import Experts, ExpertWeights, Live, Pairs
from sut.kernels.arrays import merge_axes
from sut.kernels.exchange import Exchange

# While a function is traced for one token: that token's offsets, by the name of the weight.
_offsets: ContextVar[Mapping[str, Array]] = ContextVar("offsets")


class NeedsOneStepError(Exception):
    """A weight that differs by step was read for all tokens at once."""

    def __init__(self, reader: "OffsetReader | None" = None) -> None:
        self.reader = reader  # If its offsets could go into a function of rows.


@dataclass(frozen=True, eq=False)
class OffsetReader:
    """Flax calls it whenever the weight is read. Without offsets, it refuses."""

    name: str
    by_step: Float[Array, "steps ..."] | None

    def __call__(self, _: nnx.Variable, value: Array) -> Array:
        if (offset := _offsets.get({}).get(self.name)) is None:
            raise NeedsOneStepError(None if self.by_step is None else self)
        return value + offset


@dataclass(frozen=True, eq=False)
class FactorsByStep:
    """What all steps add to one linear layer. It takes over the layer's bias."""

    down: Float[Array, "steps *experts inputs rank"]
    up: Float[Array, "steps *experts rank outputs"]
    bias: Float[Array, "steps *experts outputs"] | None

    def __call__(
        self, chosen: Int[Array, "batch length k"] | None, pairs: Pairs, live: Live
    ) -> Float[Array, "batch length *k outputs"]:
        step, banks = cast(AtOwnSteps, live).step[..., None], self.down.ndim - 2
        chosen = step if chosen is None else step * self.down.shape[1] + chosen
        down, up, bias = merge_axes((self.down, self.up, self.bias), banks)
        return live.map_experts(
            Experts([ExpertWeights(down), ExpertWeights(up, bias)]), chosen, pairs
        )


class AtOwnSteps:
    """A `Live` that knows the step of each token."""

    def __init__(self, live: Live, step: Int[Array, "batch length"]) -> None:
        self._live, self.step = live, step
        self.map, self.map_and_sum, self.update = (
            partial(self._by_row, method) for method in (live.map, live.map_and_sum, live.update)
        )

    @classmethod
    def of(cls, live: Live, step: Int[Array, "batch length"]) -> Live:
        if isinstance(live, Exchange):  # It would send the steps' factors to other devices.
            raise NeedsOneStepError
        return cast(Live, cls(live, step))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._live, name)

    def _by_row(
        self, method: Callable[..., Any], function: Callable[..., Any], *rows: PyTree
    ) -> Any:
        """Only tracing a function shows which weights it reads, so this learns them one by one."""

        def for_one_token(*inputs: PyTree) -> Any:
            *row, own = inputs
            before = _offsets.set(own)
            try:
                found = function(*jax.tree.map(lambda x: x[None], row))
            finally:
                _offsets.reset(before)
            return jax.tree.map(lambda x: jnp.squeeze(x, 0), found)

        offsets: dict[str, Array] = {}
        while True:
            try:
                if not offsets:
                    return method(function, *rows)
                return method(jax.vmap(for_one_token), *rows, offsets)
            except NeedsOneStepError as error:
                if not (reader := error.reader) or reader.by_step is None or reader.name in offsets:
                    raise
                offsets[reader.name] = reader.by_step.at[self.step].get(mode="clip")
