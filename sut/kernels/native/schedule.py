"""Running one step of a loop so that kernels work in place, and XLA has little left to copy.

A kernel adds its result straight to a sum that would follow it, and writes what the backward pass
needs straight into that array's stack, from which later kernels read it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from sut.kernels.native.calls import Call, Mode
from sut.kernels.native.graph import Node, Operation

# If one of these keeps the number of elements, it keeps their values and their order.
_VIEWS = {"broadcast_in_dim", "copy", "name", "reduce_sum", "reshape", "slice", "squeeze"}


def base_of(node: Node) -> Node:
    """The array that `node` is only a view of. As XLA may, this skips a rounding to bfloat16."""
    while (source := node.source) and source.inputs:
        given = source.inputs[0]
        is_view = (
            source.name in _VIEWS
            or (source.name == "pad" and not any(map(any, source.params["padding_config"])))
            or (
                source.name == "convert_element_type"
                and {str(given.dtype), str(node.dtype)} <= {"float32", "bfloat16"}
            )
        )
        if not is_view or math.prod(given.shape) != math.prod(node.shape):
            break
        node = given
    return node


def needed_for(
    operations: Sequence[Operation], outputs: Iterable[Node], known: Iterable[Node] = ()
) -> list[Operation]:
    """Those that lead from what is known to the outputs, without the views."""
    wanted, known, found = set(map(base_of, outputs)), set(known), []
    for operation in reversed(operations):
        if any(x in wanted and x not in known for x in operation.outputs):
            found.append(operation)
            wanted.update(map(base_of, operation.inputs))
    return found[::-1]


class _Addition(NamedTuple):
    other: Node
    total: Node


class Schedule:
    """The operations that give `outputs`, with each addition that a kernel can take over."""

    def __init__(
        self,
        operations: Sequence[Operation],
        outputs: Sequence[Node],
        residuals: Sequence[Node] = (),
    ) -> None:
        self.operations, self.outputs = list(operations), outputs
        self.calls = {x: call for x in operations if (call := Call.of(x))}
        self.additions: dict[Node, _Addition] = {}  # By the kernel's result.
        uses = Counter(
            map(base_of, [*outputs, *residuals, *(x for op in operations for x in op.inputs)])
        )
        ready = {x: i for i, operation in enumerate(operations) for x in operation.outputs}
        for operation in (x for x in operations if x.name in ("add", "add_any")):
            (total,), terms = operation.outputs, list(map(base_of, operation.inputs))
            other, last = sorted(terms, key=lambda x: ready.get(x, -1))
            is_whole = all(x.shape == total.shape for x in operation.inputs)
            is_earlier = ready.get(other, -1) < ready.get(last, -1)
            if is_whole and is_earlier and uses[last] == 1 and self._can_add(last):
                self.additions[last], ready[total] = _Addition(other, total), ready[last]
                self.operations.remove(operation)

    def _can_add(self, result: Node) -> bool:
        if (source := result.source) is None or source not in self.calls:
            return False
        place = len(source.inputs) + source.outputs.index(result)
        return Mode.CAN_ADD in self.calls[source].modes[place]

    def run(
        self,
        values: Mapping[Node, Array],
        step: Int[Array, ""],
        filled: Mapping[Node, Array],
        to_fill: Mapping[Node, Array],
    ) -> tuple[list[Array], list[Array]]:
        """The outputs, and `to_fill` with this step's entries. `filled` are only read."""
        state = _State(dict(values), dict(filled), dict(to_fill), step)
        for operation in self.operations:
            state.fill_stacks()
            if operation in self.calls:
                self._call(operation, state)
            else:
                state.values.update(operation.run([state.read(x) for x in operation.inputs]))
        state.fill_stacks()
        return [state.read(x) for x in self.outputs], [state.filled[x] for x in to_fill]

    def _call(self, operation: Operation, state: "_State") -> None:
        call, count = self.calls[operation], len(operation.inputs)
        inputs, onto, modes = [], {}, [Mode.PLAIN] * len(call.modes)
        for i, node in enumerate(operation.inputs):
            stack = state.filled.get(base_of(node))
            if stack is None or stack.dtype != node.dtype or i in call.aliases:
                inputs.append(state.elements(node))
            else:
                inputs.append(stack)
                modes[i] = Mode.STACKED
        for i, node in enumerate(operation.outputs):
            if node in self.additions:
                other = state.elements(self.additions[node].other).astype(node.dtype)
                onto[i], modes[count + i] = other, Mode.ADDS
            elif node in state.to_fill and i not in call.aliases.values():
                onto[i], modes[count + i] = state.to_fill.pop(node), Mode.STACKED
        step = state.step if Mode.STACKED in modes else None
        shapes = operation.inputs + operation.outputs
        found = call._replace(modes=modes).run(inputs, shapes, onto, step)
        for node, mode, array in zip(operation.outputs, modes[count:], found, strict=True):
            name = self.additions[node].total if mode == Mode.ADDS else node
            (state.filled if mode == Mode.STACKED else state.values)[name] = array


class _State(NamedTuple):
    values: dict[Node, Array]  # Each has its node's elements, though perhaps not its shape or type.
    filled: dict[Node, Array]
    to_fill: dict[Node, Array]
    step: Int[Array, ""]

    def read(self, node: Node) -> Array:
        x = self.elements(node)
        return x if x.shape == node.shape else jnp.reshape(x, node.shape)

    def elements(self, node: Node) -> Array:
        base = base_of(node)
        if base not in self.values:
            self.values[base] = (
                entry(self.filled[base], self.step) if base.constant is None else base.constant
            )
        x = self.values[base]
        return x if x.dtype == node.dtype else x.astype(node.dtype)

    def fill_stacks(self) -> None:
        """At once, so that kernels read the stack, and the array is free to be overwritten."""
        for node in [x for x in self.to_fill if x in self.values]:
            self.filled[node] = with_entry(self.to_fill.pop(node), self.step, self.read(node))


def entry(stack: Array, step: Int[Array, ""]) -> Array:
    return jax.lax.dynamic_index_in_dim(stack, step, 0, False, allow_negative_indices=False)


def with_entry(stack: Array, step: Int[Array, ""], x: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(stack, x, step, 0, allow_negative_indices=False)
