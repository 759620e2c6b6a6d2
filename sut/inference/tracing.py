"""What happened to each token at each step. It has its own program, so answering pays nothing."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sut.config import Config
from sut.data.examples import Examples, Indices
from sut.inference.programs import Programs
from sut.model import StackOutput, Usage
from sut.model.transformer import Ids, joined
from sut.model.weights import Weights, abstract_model, with_weights
from sut.parallel import Partitioner
from sut.tasks import Task

NO_EXPERT = -1


class StackTrace(NamedTuple):
    tokens: list[str]  # After an encoder, a decoder's positions go by the token that each wrote.
    depths: Int[np.ndarray, " length"]
    remaining: Float[np.ndarray, "steps length"]  # At the start of each step; 0 once halted.
    # By router. `NO_EXPERT` and 0 where a token has halted.
    experts: dict[str, Int[np.ndarray, "steps length k"]]
    gates: dict[str, Float[np.ndarray, "steps length k"]]
    # `h` after each step, if it was asked for. A halted token keeps its last.
    hidden_states: Float[np.ndarray, "steps length width"] | None = None


class Trace(NamedTuple):
    input: str
    output: str
    threshold: float
    stacks: dict[str, StackTrace]  # "encoder", "decoder" or both. A blank input has neither.

    @property
    def first_stack(self) -> StackTrace:
        """The one that read the input."""
        return next(iter(self.stacks.values()))

    def as_json(self) -> dict[str, Any]:
        stacks = {
            name: {field: x for field, x in stack._asdict().items() if x is not None}
            for name, stack in self.stacks.items()
        }
        lists = jax.tree.map(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, stacks)
        return self._asdict() | {"stacks": lists}


# By stack and router, summed over all the inputs.
TotalUsage = dict[str, dict[str, Usage]]


class Traced(NamedTuple):
    traces: list[Trace]
    usage: TotalUsage


class Recording(NamedTuple):
    """What a compiled program returns of one batch, by stack. Every array has rows first."""

    traces: dict[str, StackTrace]
    ids: dict[str, Any]
    usage: TotalUsage


class Tracer:
    """Runs the model over each source and its answer, which repeats what finding the answer did."""

    def __init__(
        self, config: Config, task: Task, partitioner: Partitioner, one_length: int = 0
    ) -> None:
        self.task, self.partitioner = task, partitioner
        self.model = abstract_model(config.model, task.symbols)
        self._batch_tokens = config.eval.batch_tokens
        self._programs = {
            hidden_states: Programs(partial(self._forward, hidden_states), partitioner, one_length)
            for hidden_states in (False, True)
        }

    def __call__(
        self, weights: Weights, examples: Examples, threshold: float, hidden_states: bool = False
    ) -> tuple[list[dict[str, StackTrace]], TotalUsage]:
        run = self._programs[hidden_states].in_batches
        sides = (examples.source, examples.target, self.model.target_length)
        batches = run(weights, threshold, self._batch_tokens, *sides)
        return self.unpack(len(examples), ((x.members, x.results) for x in batches))

    def unpack(
        self, count: int, batches: Iterable[tuple[Indices, Recording]]
    ) -> tuple[list[dict[str, StackTrace]], TotalUsage]:
        """Each example's stacks, from the recordings of the batches that held them."""
        found: list[dict[str, StackTrace]] = [{} for _ in range(count)]
        usages, names = [], self.model.config.stacks
        for members, (stacks, ids, usage) in batches:
            usages.append(jax.tree.map(lambda x: x.sum(0, np.float64), usage))
            for row, member in enumerate(members):
                found[member] = {n: self._cut(stacks[n], row, ids[n][row]) for n in names}
        return found, add_usage(usages)

    def _forward(
        self,
        hidden_states: bool,
        weights: Weights,
        threshold: Float[Array, ""],
        source: Ids,
        target: Ids,
    ) -> Recording:
        _, stacks = with_weights(self.model, weights).read_out(
            source,
            target,
            threshold=threshold,
            kernels=self.partitioner.kernels,
            hidden_states=hidden_states,
        )
        return record(stacks, source, target, hidden_states)

    def _cut(self, batch: StackTrace, row: int, ids: Int[np.ndarray, " padded"]) -> StackTrace:
        length = np.count_nonzero(batch.depths[row])
        routers = sorted(batch.experts, key=_order_of_running)
        return StackTrace(
            list(map(_as_typed, self.task.spell(ids[:length].tolist()))),
            batch.depths[row, :length],
            batch.remaining[row, :, :length],
            {name: batch.experts[name][row, :, :length] for name in routers},
            {name: batch.gates[name][row, :, :length] for name in routers},
            None if batch.hidden_states is None else batch.hidden_states[row, :, :length],
        )


def record(
    stacks: dict[str, StackOutput], source: Ids, target: Ids, hidden_states: bool = False
) -> Recording:
    written = target if "encoder" in stacks else joined(source, target)

    def in_first_row(x: Array) -> Array:  # Usage belongs to no one row, but results must.
        return jnp.zeros((len(source), *x.shape), x.dtype).at[0].set(x)

    usage = {name: jax.tree.map(in_first_row, stack.usage) for name, stack in stacks.items()}
    traces = {name: _by_row(stack, hidden_states) for name, stack in stacks.items()}
    return Recording(traces, {"encoder": source, "decoder": written}, usage)


def add_usage(usages: Sequence[TotalUsage]) -> TotalUsage:
    return jax.tree.map(lambda *parts: sum(parts), *usages) if usages else {}


def _by_row(stack: StackOutput, hidden_states: bool) -> Any:
    """A `StackTrace` whose arrays have a first axis of rows, and no tokens yet."""
    step = jnp.arange(len(stack.remaining))[None, :, None, None]
    experts, gates = {}, {}
    for name, choices in stack.routing.items():
        ran = step < stack.depth[:, None, :, None]
        if (layer := _layer(name)) is not None:
            ran &= step == layer
        experts[name] = jnp.where(ran, choices.chosen.swapaxes(0, 1), NO_EXPERT)
        gates[name] = jnp.where(ran, choices.gates.swapaxes(0, 1).astype(jnp.float32), 0)
    arrays: list[Any] = [stack.depth, stack.remaining.swapaxes(0, 1), experts, gates]
    if hidden_states and stack.hidden_states is not None:
        arrays.append(stack.hidden_states.swapaxes(0, 1))
    return StackTrace([], *arrays)


@lru_cache(maxsize=2**16)
def _as_typed(token: str) -> str:
    """A vocabulary spells a character that it lacks in bytes, so that `<` can be `<0x3C>`."""
    byte = re.fullmatch("<0x([2-7][0-9A-F])>", token)
    return chr(int(byte[1], 16)) if byte else token


def _layer(router: str) -> int | None:
    """The one step that a router serves, as `2/feed_forward` of an untied model does.

    The prelude and the coda, which every token passes once, are shown at the first step.
    """
    block = router.rpartition("/")[0]
    if block.startswith(("prelude", "coda")):
        return 0
    return int(block) if block.isdecimal() else None


@cache
def _order_of_running(router: str) -> tuple[bool, bool, int, bool, bool]:
    number = int(re.sub(r"\D", "", router) or 0)
    closes, opens = router.startswith("coda"), router.startswith("prelude")
    return closes, not opens, number, router.endswith("feed_forward"), "cross" in router
