"""What happened to each token at each step. It has its own program, so answering pays nothing."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sut.config import Config
from sut.data.batching import inference_batches
from sut.data.examples import Examples
from sut.inference.programs import Programs
from sut.model import StackOutput, Usage
from sut.model.transformer import Ids, joined
from sut.model.weights import Weights, blueprint, with_weights
from sut.parallel import Layout
from sut.tasks import Task

NO_EXPERT = -1


class StackTrace(NamedTuple):
    tokens: list[str]  # After an encoder, a decoder's positions go by the token that each wrote.
    depths: Int[np.ndarray, " length"]
    remaining: Float[np.ndarray, "steps length"]  # At the start of each step; 0 once halted.
    # By router. `NO_EXPERT` and 0 where a token has halted.
    experts: dict[str, Int[np.ndarray, "steps length k"]]
    gates: dict[str, Float[np.ndarray, "steps length k"]]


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
        stacks = {name: stack._asdict() for name, stack in self.stacks.items()}
        lists = jax.tree.map(lambda x: x.tolist() if isinstance(x, np.ndarray) else x, stacks)
        return self._asdict() | {"stacks": lists}


# By stack and router, summed over all the inputs.
TotalUsage = dict[str, dict[str, Usage]]


class Traced(NamedTuple):
    traces: list[Trace]
    usage: TotalUsage


class Tracer:
    """Runs the model over each source and its answer, which repeats what finding the answer did."""

    def __init__(self, config: Config, task: Task, layout: Layout) -> None:
        self.task, self.kernels = task, layout.kernels
        self.model = blueprint(config.model, task.symbols)
        self._batch_tokens = config.eval.batch_tokens * layout.mesh.size
        self._run = Programs(self._forward, layout)

    def __call__(
        self, weights: Weights, examples: Examples, threshold: float
    ) -> tuple[list[dict[str, StackTrace]], TotalUsage]:
        found: list[dict[str, StackTrace]] = [{} for _ in range(len(examples))]
        usages = []
        for members, rows, length in inference_batches(examples.lengths, self._batch_tokens):
            chosen = examples.select(members)
            ids = {
                "encoder": chosen.source.padded(rows, length),
                "decoder": chosen.target.padded(rows, self.model.target_length(length)),
            }
            (stacks, usage), _ = self._run(weights, threshold, *ids.values())
            if "encoder" not in stacks:
                ids["decoder"] = np.asarray(joined(*map(jnp.asarray, ids.values())))
            usages.append(jax.tree.map(lambda x: x.sum(0, np.float64), usage))
            for row, member in enumerate(members):
                found[member] = {
                    name: self._cut(stacks[name], row, ids[name][row])
                    for name in ids
                    if name in stacks
                }
        return found, add_usage(usages)

    def _forward(
        self, weights: Weights, threshold: Float[Array, ""], source: Ids, target: Ids
    ) -> tuple[dict[str, StackTrace], TotalUsage]:
        model = with_weights(self.model, weights)
        stacks = model(source, target, threshold=threshold, kernels=self.kernels).stacks

        def in_first_row(x: Array) -> Array:  # Usage belongs to no one row, but results must.
            return jnp.zeros((len(source), *x.shape), x.dtype).at[0].set(x)

        usage = {name: jax.tree.map(in_first_row, stack.usage) for name, stack in stacks.items()}
        return {name: _by_row(stack) for name, stack in stacks.items()}, usage

    def _cut(self, batch: StackTrace, row: int, ids: Int[np.ndarray, " padded"]) -> StackTrace:
        length = np.count_nonzero(batch.depths[row])
        routers = sorted(batch.experts, key=_order_of_running)
        return StackTrace(
            list(map(_as_typed, self.task.spell(ids[:length].tolist()))),
            batch.depths[row, :length],
            batch.remaining[row, :, :length],
            {name: batch.experts[name][row, :, :length] for name in routers},
            {name: batch.gates[name][row, :, :length] for name in routers},
        )


def add_usage(usages: Sequence[TotalUsage]) -> TotalUsage:
    return jax.tree.map(lambda *parts: sum(parts), *usages) if usages else {}


def _by_row(stack: StackOutput) -> Any:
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
    return StackTrace([], *arrays)


def _as_typed(token: str) -> str:
    """A vocabulary spells a character that it lacks in bytes, so that `<` can be `<0x3C>`."""
    byte = re.fullmatch("<0x([2-7][0-9A-F])>", token)
    return chr(int(byte[1], 16)) if byte else token


def _layer(router: str) -> int | None:
    """The one step that a router serves, as `2/feed_forward` of an untied model does.

    Opening and closing blocks, which every token passes once, are shown at the first step.
    """
    block = router.rpartition("/")[0]
    if block.startswith(("opening", "closing")):
        return 0
    return int(block) if block.isdecimal() else None


def _order_of_running(router: str) -> tuple[bool, bool, int, bool, bool]:
    number = int(re.sub(r"\D", "", router) or 0)
    closes, opens = router.startswith("closing"), router.startswith("opening")
    return closes, not opens, number, router.endswith("feed_forward"), "cross" in router
