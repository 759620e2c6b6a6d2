"""Answers that are written token by token: batching their prompts, and running the search."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from sut.config import DecodeConfig
from sut.data.batching import inference_batches
from sut.data.examples import Indices, Sequences
from sut.doctor.fallback import compiled
from sut.inference.answers import Alternatives, Answers, require_finite, without_blanks
from sut.inference.cache_memory import slots_that_fit
from sut.inference.next_tokens import Rules
from sut.inference.sampling import Sampling, Seeds
from sut.inference.search import Found, Queue, Search, SearchState
from sut.inference.stops import automaton
from sut.model import PADDING, Transformer
from sut.model.packing import Packed, pack
from sut.model.weights import Weights, with_weights
from sut.parallel import Partitioner
from sut.parallel.partitioner import EVERYWHERE, ROWS
from sut.tasks.codec import Codec, SpacedPrompt

PROMPTS_PER_SLOT = 8  # In one queue.
_ROUNDS_PER_CALL = 256  # Between calls, Python can be interrupted.
_MAX_PROGRAMS = 32


class Request(NamedTuple):
    model: Transformer  # With shapes in place of weights.
    weights: Weights
    decode: DecodeConfig
    threshold: float
    seeds: Seeds


class _Progress(NamedTuple):
    is_done: Bool[Array | np.ndarray, " devices"]
    found: Found
    settled: Int[Array | np.ndarray, "slots positions"]


class _Programs(NamedTuple):
    start: Callable[..., SearchState]
    advance: Callable[..., tuple[SearchState, _Progress]]


class Generator:
    """It compiles again only for other shapes, or for another kind of search."""

    def __init__(
        self, codec: Codec, partitioner: Partitioner, batch_tokens: int, padded_length: int = 0
    ) -> None:
        """All prompts that fit within `padded_length` share one program."""
        self._codec, self._partitioner, self._padded_length = codec, partitioner, padded_length
        self._batch_tokens = batch_tokens
        self._programs: dict[Any, _Programs] = {}
        self._packers: dict[str, Callable[[Weights], Packed]] = {}
        self._packed: dict[Any, tuple[Packed, list[weakref.ref[Array]]]] = {}
        self._automaton = lru_cache(maxsize=4)(lambda stops: automaton(stops, self._token_bytes))

    def answer(self, request: Request, inputs: Sequence[list[int]]) -> Iterator[Answers]:
        """Each queue is run when it is asked for. Blank inputs are in none."""
        places, sources = without_blanks(inputs)
        prompts = [inputs[place] for place in places]
        seeds = np.array([request.seeds(x) if request.decode.temperature else 0 for x in prompts])
        rules = self._rules(request.decode, prompts)
        for members, slots, length in list(self._batches(request, sources.lengths)):
            queue, rows = self._queue([prompts[n] for n in members], seeds[members], slots, length)
            run = self._runner(request, rules, queue, slots)
            start = time.perf_counter()
            (last,) = deque(run(_ROUNDS_PER_CALL), maxlen=1)
            best, depths, truncated, searched, nbest = jax.tree.map(lambda x: x[rows], last.found)  # noqa: B023
            require_finite(best.log_probability)
            encoder = {} if depths is None else {"encoder": depths}
            yield Answers(
                places[members],
                best.tokens,
                best.log_probability,
                encoder | {"decoder": best.depths},
                time.perf_counter() - start,
                truncated,
                encoder | {"decoder": searched},
                Alternatives(nbest.tokens, nbest.log_probability),
                stops=request.decode.stop,
            )

    def stream(self, request: Request, prompt: list[int]) -> Iterator[tuple[list[int], bool]]:
        """The answer's tokens so far, and last the whole answer, with whether it is truncated."""
        ((_, slots, length),) = self._batches(request, np.array([len(prompt)]))
        queue, _ = self._queue([prompt], np.array([request.seeds(prompt)]), slots, length)
        rules = self._rules(request.decode, [prompt])
        for now in self._runner(request, rules, queue, slots)(1):
            if now.is_done.all():
                require_finite(now.found.best.log_probability[:1])
                tokens = now.found.best.tokens[0]
            else:
                tokens = now.settled[0]
            yield tokens[tokens != PADDING].tolist(), bool(now.found.truncated[0])

    def _batches(
        self, request: Request, lengths: Int[np.ndarray, " prompts"]
    ) -> Iterator[tuple[Indices, int, int]]:
        """Each queue's members, its slots on one device, and its padded length."""
        decode, devices = request.decode, self._partitioner.mesh.size
        tokens, new_tokens = self._batch_tokens // decode.hypotheses, decode.max_new_tokens or 0
        shared = 0 if new_tokens else self._padded_length
        buckets: dict[tuple[int, int], list[Indices]] = {}
        for members, rows, length in inference_batches(
            lengths, tokens * devices, new_tokens, shared
        ):
            slots = 1 if len(lengths) == 1 and not shared else -(-rows // devices)
            buckets.setdefault((slots, length), []).append(members)
        for (wanted, length), parts in buckets.items():
            packed = self._pack(request)
            slots = slots_that_fit(request.model, packed, decode, length, wanted, self._partitioner)
            members, size = np.concatenate(parts), PROMPTS_PER_SLOT * slots * devices
            for first in range(0, len(members), size):
                yield members[first : first + size], slots, length

    def _queue(
        self, prompts: Sequence[list[int]], seeds: np.ndarray, slots: int, length: int
    ) -> tuple[Queue, Indices]:
        """With the row of each prompt. They are dealt out to the devices in turn."""
        size, devices = PROMPTS_PER_SLOT * slots, self._partitioner.mesh.size
        rows = np.arange(len(prompts)) % devices * size + np.arange(len(prompts)) // devices
        source = np.full((size * devices, length), PADDING, np.int32)
        by_row, needs_space = np.zeros(len(source), np.int32), np.zeros(len(source), bool)
        source[rows], by_row[rows] = Sequences.of(prompts).padded(len(rows), length), seeds
        needs_space[rows] = [isinstance(prompt, SpacedPrompt) for prompt in prompts]
        return Queue(*map(self._partitioner.put_rows, (source, by_row, needs_space))), rows

    def _rules(self, decode: DecodeConfig, prompts: Sequence[list[int]]) -> Rules:
        is_running = bool(self._codec.block_size)
        spaced = self._allowed if is_running else None  # So that a space needs no new program.
        if any(isinstance(prompt, SpacedPrompt) for prompt in prompts):
            spaced = self._spaced
        sampling = jax.tree.map(np.float32, Sampling.of(decode)) if decode.temperature else None
        stops = self._automaton(decode.stop) if decode.stop else None
        rules = (self._allowed, sampling, np.bool_(is_running), spaced, stops)
        return Rules(*jax.device_put(rules, self._partitioner.everywhere))

    def _runner(
        self, request: Request, rules: Rules, queue: Queue, slots: int
    ) -> Callable[[int], Iterator[_Progress]]:
        """Compiles and packs what is needed. The result runs so many rounds at a time."""
        partitioner, weights = self._partitioner, request.weights
        settings = (rules, jax.device_put(np.float32(request.threshold), partitioner.everywhere))
        # What differs between equal programs comes in `rules`.
        fixed = {"seed": 0, "stop": (), "top_p": 1, "temperature": float(bool(rules.sampling))}
        request = request._replace(decode=request.decode.model_copy(update=fixed))
        shapes = str(jax.tree.map(np.shape, (rules, queue)))

        def key() -> Any:
            return request.model.config, request.decode, shapes, partitioner.kernels_name

        if key() not in self._programs:
            build = partial(self._compile, request, settings, queue, slots)
            programs = compiled(build, partitioner.kernels_name)
        else:
            programs = self._programs.pop(key())
        self._programs[key()] = programs  # Last, as the one that was used last.
        if len(self._programs) > _MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        given = (weights, self._pack(request), settings, queue)

        def run(rounds: int) -> Iterator[_Progress]:
            state, is_done = programs.start(*given), False
            while not is_done:
                state, progress = programs.advance(*given, state, np.int32(rounds))
                progress = jax.tree.map(np.asarray, progress)
                is_done = progress.is_done.all()
                yield progress

        return run

    def _compile(self, request: Request, settings: Any, queue: Queue, slots: int) -> _Programs:
        partitioner = self._partitioner

        def search(weights: Weights, packed: Packed, settings: Any, queue: Queue) -> Search:
            model, (rules, threshold) = with_weights(request.model, weights), settings
            return Search(
                model, packed, queue, slots, request.decode, rules, threshold, partitioner.kernels
            )

        def advance(*arguments: Any) -> tuple[SearchState, _Progress]:
            *given, state, rounds = arguments
            whole = search(*given)
            state = whole.advance(state, rounds)
            return state, _Progress(
                whole.is_done(state)[None], whole.found(state), whole.settled(state)
            )

        def on_each_device(function: Callable[..., Any], *more: Any) -> Callable[..., Any]:
            inputs = (ROWS, EVERYWHERE, ROWS, *more)
            return partitioner.on_each_device(
                function, request.weights, inputs=inputs, results=ROWS
            )

        blank = queue._replace(
            source=partitioner.put_rows(np.full(queue.source.shape, PADDING, np.int32))
        )
        given = (request.weights, self._pack(request), settings, blank)
        start = jax.jit(
            on_each_device(lambda *given: search(*given).start()), out_shardings=partitioner.rows
        )
        rest = (start(*given), np.int32(1))
        shardings = (partitioner.rows, partitioner.everywhere)
        function = jax.jit(
            on_each_device(advance, ROWS, EVERYWHERE), donate_argnums=4, out_shardings=shardings
        )
        program = function.lower(*given, *rest).compile()
        jax.block_until_ready(program(*given, *rest))  # The first call sets up its kernels.
        return _Programs(start, program)

    def _pack(self, request: Request) -> Packed:
        """Kept until any of the weights is replaced."""
        partitioner, weights, model = self._partitioner, request.weights, request.model
        name = partitioner.kernels_name
        if name not in self._packers:
            own = partitioner.on_each_device(
                lambda weights: pack(with_weights(model, weights), partitioner.kernels),
                weights,
                inputs=(),
                results=ROWS,
            )
            self._packers[name] = jax.jit(own, out_shardings=partitioner.rows)
        key, kept = (name, *map(id, weights.values())), self._packed
        if key not in kept:
            kept.clear()
            watchers = [weakref.ref(x, lambda _: kept.pop(key, None)) for x in weights.values()]
            kept[key] = self._packers[name](weights), watchers
        return kept[key][0]

    @cached_property
    def _allowed(self) -> Bool[np.ndarray, " vocabulary"]:
        return self._codec.answer_tokens()

    @cached_property
    def _spaced(self) -> Bool[np.ndarray, " vocabulary"]:
        return self._allowed & [x.startswith(b" ") for x in self._token_bytes]

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        known = self._codec.token_bytes()
        return known + [b""] * (len(self._allowed) - len(known))
