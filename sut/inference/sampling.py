"""Drawing the next token, with a temperature, top-k and top-p."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sut.config import DecodeConfig
from sut.kernels.hashing import derive
from sut.tasks.codec import SpacedPrompt

Logits = Float[Array, "rows choices"]
Scalar = Float[Array, ""] | float
_BLOCK = 64  # A draw picks a block of so many tokens, and then one of them.


class Seeds:
    """One for each input, from its own tokens, so that no sample depends on its batch.

    An input that comes again gets a new one, and so another sample.
    """

    def __init__(self, seed: int) -> None:
        self._seed, self._seen = seed, Counter[int]()

    def __call__(self, ids: Sequence[int]) -> int:
        space = b" " * isinstance(ids, SpacedPrompt)
        tokens = zlib.crc32(np.asarray(ids, "<i4").tobytes() + space)
        self._seen[tokens] += 1
        words = np.random.SeedSequence([self._seed, tokens, self._seen[tokens]]).generate_state(1)
        return int(words[0]) >> 1  # It travels as a token, so it must not be negative.


class Sampling(NamedTuple):
    """The settings that can change with no new program."""

    temperature: Scalar
    top_p: Scalar | None

    @classmethod
    def of(cls, config: DecodeConfig) -> "Sampling":
        temperature = float(np.clip(config.temperature, 1e-30, 1e30))
        return cls(temperature, config.top_p if config.top_p < 1 else None)


def sample(
    logits: Logits, config: DecodeConfig, seeds: Int[Array, " rows"], written: Int[Array, " rows"]
) -> Int[Array, " rows"]:
    """`written` counts the tokens of each answer, so that each takes other random numbers."""
    sampling = Sampling.of(config)
    floor = lowest_kept(logits, sampling, config.top_k)
    return draw(logits, floor, sampling.temperature, seeds, written)


def lowest_kept(
    logits: Logits, sampling: Sampling, top_k: int | None
) -> Float[Array, " rows"] | None:
    """The least logit that may be drawn. The temperature comes first, then top-k, then top-p."""
    if top_k:
        logits = jax.lax.top_k(logits, min(top_k, logits.shape[1]))[0]
    if sampling.top_p is None:
        return logits[:, -1] if top_k else None
    p = _weights(logits, sampling.temperature)
    wanted, order = sampling.top_p * p.sum(1), jax.lax.bitcast_convert_type(p, jnp.int32)

    # A bisection on the bits of the least probability, since sorting a vocabulary is far slower.
    def with_bit(number: Int[Array, ""], least: Int[Array, " rows"]) -> Int[Array, " rows"]:
        higher = least | (1 << 29 >> number)
        return jnp.where(p.sum(1, where=order >= higher[:, None]) >= wanted, higher, least)

    least = jax.lax.fori_loop(0, 30, with_bit, jnp.zeros(len(p), jnp.int32))
    return logits.min(1, where=order >= jnp.minimum(least, order.max(1))[:, None], initial=jnp.inf)


def draw(
    logits: Logits,
    floor: Float[Array, " rows"] | None,
    temperature: Scalar,
    seeds: Int[Array, " rows"],
    written: Int[Array, " rows"],
) -> Int[Array, " rows"]:
    """A function of rows. In two stages, it needs far fewer random numbers than tokens."""
    p = _weights(logits, temperature)
    p = p if floor is None else jnp.where(logits >= floor[:, None], p, 0)
    blocks = jnp.pad(p, ((0, 0), (0, -p.shape[1] % _BLOCK))).reshape(len(p), -1, _BLOCK)
    seeds = derive(seeds.astype(jnp.uint32), written)
    block = _race(blocks.sum(2), derive(seeds, 0))
    inside = (blocks * jax.nn.one_hot(block, blocks.shape[1])[..., None]).sum(1)
    return block * _BLOCK + _race(inside, derive(seeds, 1))


def _weights(logits: Logits, temperature: Scalar) -> Logits:
    """The probabilities, times whatever makes the largest 1."""
    return jnp.exp((logits - logits.max(1, keepdims=True)) * (1 / temperature))


def _race(weights: Logits, seeds: Array) -> Int[Array, " rows"]:
    """Of exponential waits at these rates, the shortest: the Gumbel-max trick."""
    bits = derive(seeds[:, None], jnp.arange(weights.shape[1])[None])
    uniform = ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23
    return (weights / -jnp.log(uniform)).argmax(1)
