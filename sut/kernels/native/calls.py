"""Calling a kernel from a traced program. `xla.cc` is the other side."""

import math
from collections.abc import Mapping, Sequence
from enum import IntFlag
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Int

from sut.kernels.native.graph import Operation

PREFIX = "sut_"
_MAX_AXES = 5
_LAYOUT = 2 + _MAX_AXES  # For each array: its mode, its rank and its shape.
_ABSENT = np.zeros(0, np.float32)


class Mode(IntFlag):
    """How a kernel takes an input or gives a result."""

    PLAIN = 0
    STACKED = 1  # The array has one more axis, of which the kernel uses the step's own entry.
    ADDS = 2  # The kernel adds to what the result holds.
    CAN_ADD = 4


class Call(NamedTuple):
    kernel: str
    settings: Sequence[int] | np.ndarray
    modes: Sequence[Mode]  # Of the inputs and then of the results.
    aliases: Mapping[int, int]  # From an input to the result that overwrites it.

    @classmethod
    def of(cls, operation: Operation) -> Self | None:
        """The call that a traced operation is, if it is one."""
        target = operation.params.get("target_name", "") if operation.name == "ffi_call" else ""
        if not target.startswith(PREFIX):
            return None
        attributes = {name: x.val for name, x in operation.params["attributes"]}
        modes = [Mode(int(x)) for x in attributes["layout"][::_LAYOUT]]
        aliases = dict(operation.params["input_output_aliases"])
        return cls(target.removeprefix(PREFIX), attributes["settings"], modes, aliases)

    def run(
        self,
        inputs: Sequence[Any],
        shapes: Sequence[Any],
        onto: Mapping[int, Array] | None = None,
        step: Int[Array, ""] | None = None,
    ) -> Sequence[Array]:
        """`onto` has what some results hold beforehand.

        The kernel sees the inputs and results as `shapes` have them, whatever their own shapes.
        XLA would copy an array that is reshaped on its way to being overwritten.
        """
        onto = onto or {}
        overwritten = {result: inputs[i] for i, result in self.aliases.items()} | dict(onto)
        results = [overwritten.get(i, x) for i, x in enumerate(shapes[len(inputs) :])]
        layout = np.zeros((len(shapes), _LAYOUT), np.int64)
        for row, mode, x in zip(layout, self.modes, shapes, strict=True):
            shape = x.shape if len(x.shape) <= _MAX_AXES else (math.prod(x.shape),)
            row[: 2 + len(shape)] = mode, len(shape), *shape
        run = jax.ffi.ffi_call(
            PREFIX + self.kernel,
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
            vmap_method="sequential",
            input_output_aliases={
                **self.aliases,
                **{len(inputs) + n: i for n, i in enumerate(onto)},
            },
        )
        return run(
            *(*inputs, *onto.values(), *([] if step is None else [step])),
            settings=np.asarray(self.settings, np.int32),
            layout=layout.ravel(),
        )


def call(
    kernel: str,
    inputs: Sequence[Array | None],
    results: Sequence[Array | jax.ShapeDtypeStruct | None],
    settings: Sequence[int] | np.ndarray = (0,),
    aliases: Mapping[int, int] | None = None,
    can_add: Sequence[int] = (),
) -> list[Any]:
    """The results have the shapes and types of `results`. None stands for an absent array.

    `can_add` names the results that the kernel could add to an array, in place of writing them.
    """
    given, like = ([_ABSENT if x is None else x for x in xs] for xs in (inputs, results))
    modes = [Mode.PLAIN] * len(given) + [Mode.CAN_ADD * (i in can_add) for i in range(len(like))]
    found = Call(kernel, settings, modes, aliases or {}).run(given, given + like)  # type: ignore[arg-type]
    return [None if x is None else y for x, y in zip(results, found, strict=True)]
