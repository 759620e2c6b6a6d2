"""The whole model, from token ids to logits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from sut.config import ModelConfig
from sut.kernels import Kernels, Live, select_kernels
from sut.kernels.arrays import keep_rows
from sut.model.block import States
from sut.model.depth import Unrolling
from sut.model.dropout import Key, dropout, row_seeds, split
from sut.model.experts import remove_biases
from sut.model.outputs import Exits, ModelOutput, StackOutput
from sut.model.pairs import PairEncoder, Sides
from sut.model.parameters import embedding, linear
from sut.model.stack import Stack
from sut.model.step_inputs import sinusoids

Ids = Int[Array, "batch length"]
Targets = Int[Array, "batch targets"]
PADDING = -1


class VocabSpec(NamedTuple):
    """What the model needs to know of a vocabulary."""

    size: int
    start: int = 0  # The decoder's first input.
    separator: int | None = None  # Begins the second segment, or the second input of a pair.
    classes: int | None = None  # A classifier answers with one of the first this many ids.
    end: int | None = None  # The end token. Without it, an answer takes one pass.
    packed: bool = False  # Whether a training target holds several documents, each closed by `end`.


class Transformer(nnx.Module):
    """The SUT, the dense UT or the untied Transformer, as the config says."""

    packed_output: Any = None  # The output layer's kernel, from `sut.model.packing`.

    def __init__(self, config: ModelConfig, symbols: VocabSpec, *, rngs: nnx.Rngs) -> None:
        if config.segment_embedding and symbols.separator is None:
            raise ValueError("segment_embedding needs the id of a separator")
        self.config = config
        self.symbols = symbols
        self.embedding = embedding(symbols.size, config.width, rngs=rngs)
        if config.segment_embedding:
            self.segments = embedding(2, config.width, rngs=rngs)
        if "encoder" in config.stacks:
            self.encoder = Stack(config, causal=config.causal, rngs=rngs)
        if "decoder" in config.stacks:
            self.decoder = Stack(config, causal=True, cross="encoder" in config.stacks, rngs=rngs)
        else:
            classes = symbols.classes or symbols.size
            self.classifier = linear(config.width, classes, role="logits", rngs=rngs)
        self.pair_encoder = PairEncoder.chosen(config, "pair_encoder", rngs)
        if self.pair_encoder and symbols.separator is None:
            raise ValueError("pair_encoder needs the id of a separator")
        if "decoder" in config.stacks and not config.tie_embeddings:
            self.output_embedding = embedding(symbols.size, config.width, rngs=rngs)
        if not config.bias:
            remove_biases(self)

    def __call__(
        self,
        source: Ids,
        target: Targets | None = None,
        *,
        threshold: Float[Array, ""] | float | None = None,
        key: Key = None,
        kernels: Kernels | None = None,
    ) -> ModelOutput:
        """Logits for each target token given those before it. Rows are padded with `PADDING`.

        A classifier reads its answer at the first source token, and a tagger at each of them, so
        they need no `target`. A decoder-only model continues the source, which must not be empty.
        """
        states, stacks = self.read_out(
            source, target, threshold=threshold, key=key, kernels=kernels
        )
        logits = partial(self.logits, target=target, kernels=kernels)
        if exits := self.exits(stacks, source, target):
            exits = exits._replace(outputs=jax.lax.map(logits, exits.outputs))
        return ModelOutput(logits(states), stacks, exits)

    def read_out(
        self,
        source: Ids,
        target: Targets | None = None,
        *,
        threshold: Float[Array, ""] | float | None = None,
        key: Key = None,
        kernels: Kernels | None = None,
        hidden_states: bool = False,
        unrolling: Unrolling | None = None,
        packed: bool = False,
    ) -> tuple[Float[Array, "batch targets width"], dict[str, StackOutput]]:
        """The forward pass up to the output layer: its input states, and each stack's output.

        In a `packed` row, what follows each end token is read as if it had a row of its own.
        """
        encoder_key, target_key, decoder_key = split(key, 3)
        options: dict[str, Any] = {
            "threshold": threshold,
            "kernels": kernels,
            "hidden_states": hidden_states,
            "unrolling": unrolling,
        }
        if self.pair_encoder:
            return self._read_pairs(self.pair_encoder, source, key=encoder_key, **options)
        stacks = {}
        if "encoder" in self.config.stacks:
            stacks["encoder"] = self.encode(source, key=encoder_key, **options)
        if "decoder" not in self.config.stacks:
            return self._at_answers(stacks["encoder"].states, source, target), stacks
        if target is None:
            raise ValueError("a decoder needs a target")
        if stacks:
            previous = jnp.roll(target, 1, axis=1).at[:, 0].set(self.symbols.start)
            mask = target != PADDING
        else:
            whole = joined(source, target)
            previous, mask = whole[:, :-1], whole[:, 1:] != PADDING
        positions = None
        if packed:
            is_first = jnp.equal(previous, jnp.asarray(self.symbols.end))
            previous = jnp.where(is_first, self.symbols.start, previous)
            options["documents"], positions = is_first.cumsum(1), _positions_since(is_first)
        y = self.embed(previous, target_key, positions=positions)
        stacks["decoder"] = self.decoder(y, mask, stacks.get("encoder"), key=decoder_key, **options)
        return self._at_answers(stacks["decoder"].states, source, target), stacks

    def logits(
        self,
        states: Float[Array, "batch targets width"],
        target: Targets | None,
        kernels: Kernels | None = None,
    ) -> Float[Array, "batch targets choices"]:
        if target is None or "decoder" not in self.config.stacks:
            return self.classifier(states)
        live = (kernels or select_kernels(self.config.kernels))(target != PADDING)
        return keep_rows(live.mask, self.output_layer()(states, live))

    def exits(
        self, stacks: dict[str, StackOutput], source: Ids, target: Targets | None
    ) -> Exits | None:
        """The last stack's output after each step, at the positions that predict the targets."""
        exits = stacks["decoder" if "decoder" in stacks else "encoder"].exits
        return jax.tree.map(jax.vmap(lambda x: self._at_answers(x, source, target)), exits)

    def target_length(self, length: int) -> int:
        """The padded length of targets, in a batch whose longest example has `length` tokens."""
        return 1 if self.symbols.end is None and self.config.layout != "tagger" else length

    def encode(
        self,
        source: Ids,
        *,
        threshold: Float[Array, ""] | float | None = None,
        key: Key = None,
        kernels: Kernels | None = None,
        hidden_states: bool = False,
        unrolling: Unrolling | None = None,
    ) -> StackOutput:
        embedding_key, stack_key = split(key, 2)
        x, mask = self.embed(source, embedding_key), source != PADDING
        return self.encoder(
            x,
            mask,
            threshold=threshold,
            key=stack_key,
            kernels=kernels,
            hidden_states=hidden_states,
            unrolling=unrolling,
        )

    @property
    def output_weights(self) -> Float[Array, "choices width"]:
        """Of a decoder's output layer."""
        layer = self.embedding if self.config.tie_embeddings else self.output_embedding
        return layer.embedding[...]

    def output_layer(self) -> Callable[[States, Live], Float[Array, "batch length choices"]]:
        """The function from states to logits. Get it outside a loop, since it transposes."""
        kernel = self.output_weights.T if self.packed_output is None else self.packed_output
        dtype = self.config.dtype
        return jax.named_scope("output_layer")(lambda x, live: live.linear(x.astype(dtype), kernel))

    def embed(self, ids: Ids, key: Key = None, positions: Ids | None = None) -> States:
        """Positions count from 0 along a row, unless each token's is given."""
        x = self.embedding(jnp.maximum(ids, 0))
        if self.config.segment_embedding:
            second: Bool[Array, "batch length"] = jnp.cumsum(ids == self.symbols.separator, 1) > 0
            x += self.segments(second.astype(int))
        if self.config.scale_embeddings:
            x *= self.config.width**0.5
        if self.config.absolute_positions:
            places = jnp.arange(ids.shape[1])[None] if positions is None else positions
            x += sinusoids(places.ravel(), self.config.width).reshape(*places.shape, x.shape[2])
        return dropout(x, self.config.dropout, row_seeds(key, self.config.dropout, ids.shape))

    def _read_pairs(
        self, join: PairEncoder, source: Ids, **options: Any
    ) -> tuple[Float[Array, "batch 1 width"], dict[str, StackOutput]]:
        sides = Sides.of(source, self.symbols.separator)
        inputs = sides.apart(source, PADDING)
        inputs = jnp.where(inputs == self.symbols.separator, self.symbols.start, inputs)
        encoded = self.encode(inputs, **options)
        u, v = jnp.split(keep_rows(encoded.mask[:, 0], encoded.states[:, 0]), 2)
        return join.checked("__call__", join(u, v), u)[:, None], {
            "encoder": sides.together(encoded)
        }

    def _at_answers(self, by_token: Array, source: Ids, target: Targets | None) -> Array:
        """From the tokens of the last stack, those that predict the targets."""
        if self.config.layout == "classifier":
            return by_token[:, :1]
        if self.config.layout == "decoder" and target is not None:
            return by_token[jnp.arange(len(source))[:, None], _places_after(source, target) - 1]
        return by_token


def joined(source: Ids, target: Targets) -> Int[Array, "batch length+targets"]:
    """Each sequence's source, then its target, then all the padding."""
    room = jnp.pad(source, ((0, 0), (0, target.shape[1])), constant_values=PADDING)
    return room.at[jnp.arange(len(source))[:, None], _places_after(source, target)].set(target)


def _places_after(source: Ids, target: Targets) -> Targets:
    return (source != PADDING).sum(1, keepdims=True) + jnp.arange(target.shape[1])[None]


def _positions_since(is_first: Bool[Array, "batch length"]) -> Ids:
    place = jnp.arange(is_first.shape[1])[None]
    return place - jax.lax.cummax(jnp.where(is_first, place, 0), axis=1)
