"""The decoding loop, with continuous batching of sequences and of depths.

Prompts wait in a queue, and each takes a slot as one comes free. In a round, new tokens pass the
prelude, all looping tokens take some steps together, and the slots whose tokens have halted choose
their next ones. No slot's answer depends on any other.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from sut.config import DecodeConfig
from sut.data.lengths import answer_limits, decoded_positions
from sut.inference.beams import Beams, Hypotheses, Outcome
from sut.inference.next_tokens import Rules, Turn, next_tokens
from sut.inference.stops import BEFORE_SPACE, EMPTY
from sut.kernels import Kernels, select_kernels
from sut.kernels.arrays import select_rows
from sut.model import PADDING, Transformer
from sut.model.cost import count_macs
from sut.model.decoding import CachedDecoder, DecoderState, Threshold
from sut.model.packing import Packed, pack, with_packed

TOKENS_PER_DECISION = 12  # On a GPU, the host must wait for each decision to go on.
_TOKENS_PER_ADMISSION = 2048  # Prompts are read in batches of about so many.


class Queue(NamedTuple):
    source: Int[Array, "prompts length"]  # A row of padding gets no answer.
    seeds: Int[Array, " prompts"]
    needs_space: Bool[Array, " prompts"]  # Whether the answer must begin with one.


class Found(NamedTuple):
    best: Hypotheses
    source_depths: Int[Array, "prompts length"] | None
    # The answer reached the length limit, or won only because a likelier one was cut off there.
    truncated: Bool[Array, " prompts"]
    searched: Int[Array, "prompts beam positions"]  # The steps run in each place of the beam.
    nbest: Hypotheses  # Best first.


class _Slots(NamedTuple):
    prompt: Int[Array, " slots"]  # Its place in the queue, or past the end.
    position: Int[Array, " slots"]
    turn: Turn  # By slot.
    has_new_tokens: Bool[Array, " slots"]  # The decoder has yet to begin them.
    beams: Beams


class SearchState(NamedTuple):
    admitted: Int[Array, " 1"]  # How many prompts have left the queue.
    slots: _Slots
    decoder: DecoderState
    outcomes: Outcome  # By prompt, of those that have left their slots.
    source_depths: Int[Array, "prompts length"]


class _Passing(NamedTuple):
    decoder: DecoderState
    passes: Int[Array, ""]
    waited: Int[Array, ""]  # Passes that slots sat out, added up.


_Counted = tuple[SearchState, Int[Array, ""]]  # With the rounds that are left.


class Search:
    """Answers a queue in `slots` slots. Call `advance` on `start` until it `is_done`."""

    def __init__(
        self,
        model: Transformer,
        packed: Packed,
        queue: Queue,
        slots: int,
        config: DecodeConfig,
        rules: Rules,
        threshold: Threshold,
        kernels: Kernels,
    ) -> None:
        assert model.symbols.end is not None
        self.model, self.queue, self.slots, self.end = model, queue, slots, model.symbols.end
        self.config, self.rules, self.threshold, self.kernels = config, rules, threshold, kernels
        self.beam, self.has_encoder = config.hypotheses, "encoder" in model.config.stacks
        self.positions = decoded_positions(model.config, config, queue.source.shape[1])
        self.lengths = (queue.source != PADDING).sum(1)
        self.queued = jnp.where(self.lengths > 0, jnp.arange(len(self.lengths)) + 1, 0).max()
        fitting = max(1, _TOKENS_PER_ADMISSION // queue.source.shape[1])
        self.group = slots if self._on_device else min(slots, fitting)  # Admitted at once.
        packed_model = with_packed(model, packed)
        self.output_layer = packed_model.output_layer()
        self.decoder = CachedDecoder(packed_model.decoder, kernels, threshold, self.beam)

    def start(self) -> SearchState:
        prompts, length = self.queue.source.shape
        slots = self._new_slots(jnp.full(self.slots, prompts), jnp.zeros((self.slots, 0), int))
        decoder = self.decoder.empty(
            self.slots, self.positions, length if self.has_encoder else None
        )
        outcomes = Outcome.blank(prompts, self.config, self.positions)
        return SearchState(
            jnp.zeros(1, int), slots, decoder, outcomes, jnp.zeros((prompts, length), int)
        )

    def advance(self, state: SearchState, rounds: Int[Array, ""] | int) -> SearchState:
        """At most so many rounds or, on a GPU, so many times `TOKENS_PER_DECISION` tokens."""

        def has_work(now: _Counted) -> Bool[Array, ""]:
            return self._anyone(~self.is_done(now[0])) & (now[1] > 0)

        def admit_and_decode(now: _Counted) -> _Counted:
            return jax.lax.while_loop(
                lambda now: has_work(now) & ~self._should_admit(now[0]),
                lambda now: (self._round(now[0]), now[1] - 1),
                (jax.lax.while_loop(self._should_admit, self._admit, now[0]), now[1]),
            )

        def without_deciding(now: _Counted) -> _Counted:
            """Whatever finds nothing to do changes nothing, and costs only its launches."""
            count = math.ceil(TOKENS_PER_DECISION * self._most_passes / self._fixed_passes)
            state = jax.lax.fori_loop(0, count, lambda _, x: self._round(x), self._admit(now[0]))
            return state, now[1] - 1

        turn = without_deciding if self._on_device else admit_and_decode
        return jax.lax.while_loop(has_work, turn, (state, jnp.asarray(rounds, int)))[0]

    def is_done(self, state: SearchState) -> Bool[Array, ""]:
        return (state.admitted[0] >= self.queued) & ~state.slots.beams.is_open.any()

    def found(self, state: SearchState) -> Found:
        """A lone decoder's `depths` begin with those of the prompt."""
        ended, cut_off, searched = self._outcomes(state)
        ended = ended._replace(tokens=self._answers(ended.tokens, self.lengths))
        best = jax.tree.map(lambda x: x[:, 0], ended)
        reached = (best.tokens != PADDING).sum(1) >= self._limits(self.lengths)
        truncated = (self.lengths > 0) & (reached | (cut_off > best.log_probability))
        return Found(
            best, state.source_depths if self.has_encoder else None, truncated, searched, ended
        )

    def settled(self, state: SearchState) -> Int[Array, "slots positions"]:
        """Of each slot's answer, the first tokens that no further search can change."""
        beams = state.slots.beams
        tokens, _, log_p = jax.tree.map(
            lambda *x: jnp.concatenate(x, 1), beams.open, beams.outcome.ended
        )
        is_real = (log_p > -jnp.inf)[..., None]
        highest = tokens.max(1, where=is_real, initial=PADDING)
        differ = (is_real & (tokens != highest[:, None])).any(1).cumsum(1) > 0
        lengths = self.lengths.at[state.slots.prompt].get(mode="fill", fill_value=0)
        return self._answers(jnp.where(differ, PADDING, highest)[:, None], lengths)[:, 0]

    def _should_admit(self, state: SearchState) -> Bool[Array, ""]:
        """Reading prompts takes all the weights, so it waits until some slots are free."""
        waiting, free = self.queued - state.admitted[0], (~state.slots.beams.is_open.any(1)).sum()
        enough = jnp.minimum(waiting, min(self.group, math.ceil(self.slots / 4)))
        return self._anyone((waiting > 0) & (free >= enough))

    def _admit(self, state: SearchState) -> SearchState:
        is_free, prompts = ~state.slots.beams.is_open.any(1), len(self.lengths)
        (places,) = jnp.nonzero(is_free, size=self.group, fill_value=self.slots)
        prompt = state.admitted + jnp.arange(self.group)
        is_taken = (places < self.slots) & (prompt < self.queued)
        places = jnp.where(is_taken, places, self.slots)
        prompt = jnp.where(is_taken, prompt, prompts)
        source = self.queue.source.at[prompt].get(mode="fill", fill_value=PADDING)

        reader = CachedDecoder(self.model.decoder, self.kernels, self.threshold, self.beam)
        if self.has_encoder:
            encoded = self.model.encode(source, threshold=self.threshold, kernels=self.kernels)
            decoder, depths = reader.with_sources(state.decoder, places, encoded), encoded.depth
        else:  # The last token of a prompt is left to be the first input.
            before = jnp.pad(source[:, 1:] != PADDING, ((0, 0), (0, 1)))
            decoder, depths = reader.with_prompts(
                state.decoder, places, self.model.embed(source), before
            )
        new = self._new_slots(prompt, depths[:, :0] if self.has_encoder else depths)
        return SearchState(
            state.admitted + is_taken.sum(),
            _set_rows(state.slots, places, new),
            decoder,
            self._outcomes(state),
            _set_rows(state.source_depths, prompt, depths),
        )

    def _new_slots(self, prompt: Int[Array, " batch"], depths: Int[Array, "batch read"]) -> _Slots:
        source, seed, needs_space = jax.tree.map(
            lambda x: x.at[prompt].get(mode="clip"), self.queue
        )
        lengths = self.lengths.at[prompt].get(mode="fill", fill_value=0)
        position, first = self._given(lengths), jnp.full(len(prompt), self.model.symbols.start)
        if not self.has_encoder:
            first = source[jnp.arange(len(prompt)), position].astype(int)
        # Only running text keeps a space that opens an answer.
        stop_state = jnp.where(
            needs_space | ~jnp.asarray(self.rules.may_go_on), BEFORE_SPACE, EMPTY
        )
        depths = jnp.pad(depths, ((0, 0), (0, self.positions - depths.shape[1])))
        beams = Beams.started(self.config, first, stop_state, depths, lengths > 0)
        turn = Turn(jnp.ones_like(lengths), self._limits(lengths), needs_space, seed)
        return _Slots(prompt, position, turn, lengths > 0, beams)

    def _round(self, state: SearchState) -> SearchState:
        slots, is_open = state.slots, state.slots.beams.is_open
        position = slots.position.repeat(self.beam)[:, None]
        x = self.model.embed(slots.beams.last.reshape(-1, 1), positions=position)
        begins = (is_open & slots.has_new_tokens[:, None]).reshape(-1, 1)
        decoder = self._passes(
            self.decoder.begin(state.decoder, x, position, begins), is_open.any(1)
        )

        # A beam waits for all its hypotheses, but not for other beams.
        is_ready = is_open.any(1) & ~self._by_slot(decoder.looping).any(1)
        live = self.kernels((is_open & is_ready[:, None]).reshape(-1, 1))
        states, decoder = self.decoder.finish(decoder, live.mask)
        turn = jax.tree.map(lambda x: x.repeat(self.beam), slots.turn)
        logits, config, rules = self.output_layer(states, live), self.config, self.rules
        beams, parent = slots.beams.grown(
            next_tokens(logits, live, turn, rules, config, self.end),
            depth=self._by_slot(decoder.depth),
            position=slots.position,
            written=slots.turn.written,
            limit=slots.turn.limit,
            rules=rules,
            config=config,
            end=self.end,
        )
        if self.beam > 1:
            rows = self._by_slot(jnp.arange(len(position)))
            order = jnp.where(is_ready[:, None], rows[:, :1] + parent, rows)
            decoder = decoder._replace(cache=decoder.cache.reordered(order.ravel()))

        turn = slots.turn._replace(
            written=slots.turn.written + 1, needs_space=jnp.zeros_like(is_ready)
        )
        grown = slots._replace(position=slots.position + 1, turn=turn, beams=beams)
        slots = select_rows(is_ready, grown, slots)._replace(has_new_tokens=is_ready)
        return state._replace(slots=slots, decoder=decoder)

    def _passes(self, decoder: DecoderState, is_busy: Bool[Array, " slots"]) -> DecoderState:
        """Until the slots that wait have lost as much time as it takes to serve them."""
        if self._on_device or not self.model.config.tied:
            return jax.lax.fori_loop(0, self._fixed_passes, self.decoder.step, decoder)
        # About half of a pass is arithmetic, which a row that waits does not lose.
        patience = 2 * self._round_cost * is_busy.sum() if self._mixes_depths else jnp.inf

        def goes_on(now: _Passing) -> Bool[Array, ""]:
            return self._anyone(now.decoder.looping.any() & (now.waited < patience))

        def take_step(now: _Passing) -> _Passing:
            decoder = self.decoder.step(now.passes, now.decoder)
            waiting = is_busy & ~self._by_slot(decoder.looping).any(1)
            return _Passing(decoder, now.passes + 1, now.waited + waiting.sum())

        start = _Passing(decoder, jnp.int32(0), jnp.int32(0))
        return jax.lax.while_loop(goes_on, take_step, start).decoder

    @property
    def _round_cost(self) -> float:
        """Of the prelude, the coda and the output layer, in passes. Each reads its weights once."""
        config, symbols = self.model.config, self.model.symbols
        one, two = (count_macs(config, symbols, {"decoder": np.array([[n]])}) for n in (1, 2))
        return one / (two - one) - 1

    @property
    def _mixes_depths(self) -> bool:
        config = self.model.config
        return (config.halting or config.log_steps) and self.decoder.mixes_steps

    @property
    def _most_passes(self) -> int:
        return self.model.config.steps if self.model.config.tied else 1

    @property
    def _fixed_passes(self) -> int:
        """In each round, where the host is not to decide. It is best for half the steps halted."""
        most = self._most_passes
        if not self._mixes_depths:
            return most
        return math.ceil(most / max(1, round(math.sqrt(most / self._round_cost))))

    @property
    def _on_device(self) -> bool:
        return self.kernels(jnp.ones((1, 1), bool)).skips_on_device

    def _anyone(self, wish: Bool[Array, ""]) -> Bool[Array, ""]:
        """Devices that share experts must all take the same turns."""
        return self.kernels(wish[None, None]).anyone()

    def _outcomes(self, state: SearchState) -> Outcome:
        return _set_rows(state.outcomes, state.slots.prompt, state.slots.beams.outcome)

    def _answers(self, tokens: Int[Array, "batch beam positions"], lengths: Array) -> Array:
        places = self._given(lengths)[:, None, None] + jnp.arange(self.positions)[None, None]
        return jnp.take_along_axis(tokens, places, axis=2, fill_value=PADDING)

    def _given(self, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """The decoder's positions before the one that gives an answer's first token."""
        return 0 * lengths if self.has_encoder else jnp.maximum(lengths - 1, 0)

    def _limits(self, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        limits = answer_limits(self.model.config, self.config, lengths)
        return jnp.minimum(limits, self.positions - self._given(lengths))

    def _by_slot(self, rows: Array) -> Array:
        return rows.reshape(self.slots, self.beam)


def search(
    model: Transformer,
    source: Int[Array, "prompts length"],
    config: DecodeConfig,
    allowed: Bool[Array, " vocabulary"],
    threshold: Float[Array, ""] | float,
    kernels: Kernels | None = None,
    slots: int | None = None,
    packed: Packed | None = None,
) -> Found:
    """A whole beam search as one function, by default with a slot for each source."""
    kernels, zeros = kernels or select_kernels(model.config.kernels), jnp.zeros(len(source), int)
    queue, packed = Queue(jnp.asarray(source), zeros, zeros > 0), packed or pack(model, kernels)
    rules, slots = Rules(jnp.asarray(allowed)), slots or len(source)
    whole = Search(model, packed, queue, slots, config, rules, threshold, kernels)
    return whole.found(whole.advance(whole.start(), jnp.iinfo(jnp.int32).max))


def _set_rows(old: PyTree, places: Int[Array, " rows"], new: PyTree) -> Any:
    """A place past the end is skipped."""
    return jax.tree.map(lambda x, rows: x.at[places].set(rows, mode="drop"), old, new)
