"""What happened to each token at each step. It has its own program, so answering pays nothing."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from sut.data.examples import Indices, Sequences
from sut.inference.answers import Answers
from sut.inference.programs import Programs
from sut.inference.recording import Recording, StackTrace, TotalUsage, record
from sut.model import PADDING, Transformer
from sut.model.transformer import Ids
from sut.model.weights import Weights, with_weights
from sut.parallel import Partitioner
from sut.tasks.codec import Codec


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


class Traced(NamedTuple):
    traces: list[Trace]
    usage: TotalUsage


class Tracer:
    """Runs the model over each source and its answer, which repeats what finding the answer did."""

    def __init__(
        self,
        model: Transformer,
        codec: Codec,
        partitioner: Partitioner,
        batch_tokens: int,
        padded_length: int = 0,
    ) -> None:
        """`model` has shapes in place of weights."""
        self.model, self.codec, self.partitioner = model, codec, partitioner
        self._batch_tokens = batch_tokens
        self._programs = {
            hidden_states: Programs(
                partial(self._forward, hidden_states), partitioner, padded_length
            )
            for hidden_states in (False, True)
        }

    def __call__(
        self,
        weights: Weights,
        lines: Sequence[str],
        ids: Sequence[list[int]],
        batches: Sequence[Answers],
        threshold: float,
        hidden_states: bool = False,
    ) -> Traced:
        """`batches` are the answers to the `lines`, whose tokens are `ids`."""
        answers = {
            place: tokens[tokens != PADDING].tolist()
            for batch in batches
            for place, tokens in zip(batch.members, batch.tokens, strict=True)
        }
        recordings = [(x.members, x.recording) for x in batches if x.recording]
        if hidden_states or not recordings:
            places = np.array(list(answers), int)
            sources = Sequences.of([ids[place] for place in places])
            sides = (sources, Sequences.of(list(answers.values())), self.model.target_length)
            run = self._programs[hidden_states].in_batches
            results = run(weights, threshold, self._batch_tokens, *sides)
            recordings = [(places[x.members], x.results) for x in results]
        stacks, usage = self._unpack(len(lines), recordings)
        outputs = {
            place: batch.text(self.codec, ids[place], tokens)
            for batch in batches
            for place, tokens in zip(batch.members, batch.tokens, strict=True)
        }
        traces = [Trace(x, outputs.get(n, ""), threshold, stacks[n]) for n, x in enumerate(lines)]
        return Traced(traces, usage)

    def _unpack(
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
            list(map(_as_typed, self.codec.spell(ids[:length].tolist()))),
            batch.depths[row, :length],
            batch.remaining[row, :, :length],
            {name: batch.experts[name][row, :, :length] for name in routers},
            {name: batch.gates[name][row, :, :length] for name in routers},
            None if batch.hidden_states is None else batch.hidden_states[row, :, :length],
        )


def add_usage(usages: Sequence[TotalUsage]) -> TotalUsage:
    return jax.tree.map(lambda *parts: sum(parts), *usages) if usages else {}


@lru_cache(maxsize=2**16)
def _as_typed(token: str) -> str:
    """A vocabulary spells a character that it lacks in bytes, so that `<` can be `<0x3C>`."""
    byte = re.fullmatch("<0x([2-7][0-9A-F])>", token)
    return chr(int(byte[1], 16)) if byte else token


@cache
def _order_of_running(router: str) -> tuple[bool, bool, int, bool, bool]:
    number = int(re.sub(r"\D", "", router) or 0)
    closes, opens = router.startswith("coda"), router.startswith("prelude")
    return closes, not opens, number, router.endswith("feed_forward"), "cross" in router
