"""The cross-entropy of the output layer, a chunk of tokens at a time, so that few logits exist."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from sut.kernels import Kernels
from sut.kernels.arrays import merge_axes, split_axis
from sut.kernels.cross_entropy import summed_scores
from sut.model import PADDING, Transformer
from sut.model.extra_loss import Mean, Scalar
from sut.model.outputs import Exits
from sut.training.losses import cross_entropy

LOGIT_BYTES_AT_ONCE = 320_000_000
VOCABULARY_MULTIPLE = 128

States = Float[Array, "batch length width"]
Target = Int[Array, "batch length"]
Embedding = Float[Array, "choices width"]
# `(embedding, states, target) -> (summed loss, correct tokens)`
Score = Callable[[Embedding, States, Target], tuple[Scalar, Scalar]]


def output_loss(
    model: Transformer, states: States, target: Target, smoothing: float, kernels: Kernels
) -> tuple[Mean, Scalar]:
    """The loss of the states from `Transformer.read_out`, and the count of correct tokens."""
    tokens = (target != PADDING).sum(dtype=float)
    if "decoder" not in model.config.stacks:
        logits = model.classifier(states)
        total, correct = summed_scores(smoothing, logits, target, target != PADDING)
        return Mean(total, tokens), correct

    def score(embedding: Embedding, states: States, target: Target) -> tuple[Scalar, Scalar]:
        return kernels(target != PADDING).cross_entropy(
            states, embedding.T, target, size, smoothing
        )

    embedding, size = model.output_weights, model.symbols.size
    states = states.astype(model.config.dtype)
    chunks = max(1, -(-target.size * size * states.dtype.itemsize // LOGIT_BYTES_AT_ONCE))
    if chunks > 1:  # Otherwise a GPU's compiler pads a copy of each chunk's logits.
        embedding = jnp.pad(embedding, ((0, -size % VOCABULARY_MULTIPLE), (0, 0)))
    total, correct = _in_chunks(score, chunks, embedding, states, target)
    return Mean(total, tokens), correct


def expected_output_loss(
    model: Transformer, exits: Exits, target: Target, smoothing: float, kernels: Kernels
) -> Scalar:
    """The summed loss of each step's own answers, weighted by the chance of halting there."""

    @jax.checkpoint  # So that only one step's logits exist at a time.
    def at_step(exit: Exits) -> Scalar:
        logits = model.logits(exit.outputs, target, kernels)
        return cross_entropy(logits, target, smoothing, exit.probability).total

    return jax.lax.map(at_step, exits).sum()


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_chunks(
    score: Score, chunks: int, embedding: Embedding, states: States, target: Target
) -> tuple[Scalar, Scalar]:
    embedding = embedding.astype(states.dtype)
    total, correct = jax.lax.map(lambda x: score(embedding, *x), _cut(chunks, states, target))
    return total.sum(), correct.sum()


def _forward(
    score: Score, chunks: int, embedding: Embedding, states: States, target: Target
) -> tuple[tuple[Scalar, Scalar], tuple[Embedding, States]]:
    """The loss is one number, so its gradient can be taken now, while the logits are at hand."""
    narrow = embedding.astype(states.dtype)

    def add_chunk(d_embedding: Embedding, chunk: tuple[States, Target]) -> tuple[Embedding, Any]:
        found, gradients = jax.value_and_grad(score, (0, 1), has_aux=True)(narrow, *chunk)
        return d_embedding + gradients[0], (found, gradients[1])

    d_embedding, ((total, correct), d_states) = jax.lax.scan(
        add_chunk, jnp.zeros_like(embedding), _cut(chunks, states, target)
    )
    d_states = merge_axes(d_states, 3)[: target.size].reshape(states.shape)
    return (total.sum(), correct.sum()), (d_embedding, d_states)


def _backward(
    _: Score, __: int, gradients: tuple[Embedding, States], cotangents: tuple[Scalar, Scalar]
) -> tuple[Embedding, States, None]:
    d_embedding, d_states = ((cotangents[0] * x).astype(x.dtype) for x in gradients)
    return d_embedding, d_states, None


_in_chunks.defvjp(_forward, _backward)


def _cut(chunks: int, states: States, target: Target) -> tuple[Array, Array]:
    """Each chunk is one long row, so that a chunk's size does not depend on the rows' length."""
    (states, target), spare = merge_axes((states, target), 2), (0, -target.size % chunks)
    padded = jnp.pad(states, (spare, (0, 0))), jnp.pad(target, spare, constant_values=PADDING)
    return split_axis(padded, (chunks, 1, len(padded[1]) // chunks))
