"""The cross-entropy and its gradient in one kernel, where XLA would read the logits three times."""

from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from sut.kernels.gpu.blocks import Pointer
from sut.kernels.gpu.launch import launch
from sut.kernels.gpu.tuning import Tuning, power_of_two

Logits = Float[Array, "tokens width"]
Sums = tuple[Float[Array, ""], Float[Array, ""]]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def cross_entropy(
    tuning: Tuning, choices: int, smoothing: float, logits: Logits, target: Int[Array, " tokens"]
) -> Sums:
    """As `summed_scores`, of the first `choices` logits. A dead token's target is negative."""
    return _forward(tuning, choices, smoothing, logits, target)[0]


def _forward(
    tuning: Tuning, choices: int, smoothing: float, logits: Logits, target: Int[Array, " tokens"]
) -> tuple[Sums, Logits]:
    size = min(4 * tuning.row_elements, power_of_two(logits.shape[1]))
    scores, d_logits = launch(
        "cross_entropy",
        _score_token,
        tuning,
        (len(logits),),
        {"logits": logits, "targets": target},
        {
            "scores": jax.ShapeDtypeStruct((len(logits), 2), jnp.float32),
            "d_logits": jax.ShapeDtypeStruct(logits.shape, logits.dtype),
        },
        warps=max(1, size // 512),
        WIDTH=logits.shape[1],
        CHOICES=choices,
        SMOOTHING=smoothing,
        SIZE=size,
    )
    loss, correct = scores.sum(0)
    return (loss, correct), d_logits


def _backward(_: Tuning, __: int, ___: float, d_logits: Logits, dy: Sums) -> tuple[Logits, None]:
    return (dy[0] * d_logits).astype(d_logits.dtype), None  # XLA drops a product with 1.


cross_entropy.defvjp(_forward, _backward)


@triton.jit
def _score_token(
    logits: Pointer,
    targets: Pointer,
    scores: Pointer,
    d_logits: Pointer,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    SMOOTHING: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """The second pass finds the row in the cache."""
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * WIDTH, tl.load(targets + token)
    highest, mass, total = -1e30, 0.0, tl.zeros([SIZE], tl.float32)
    for first in range(0, tl.where(target < 0, 0, CHOICES), SIZE):
        choice = tl.multiple_of(first, SIZE) + tl.arange(0, SIZE)
        x = tl.load(row + choice, choice < WIDTH, 0).to(tl.float32)
        total += tl.where(choice < CHOICES, x, 0)
        x = tl.where(choice < CHOICES, x, float("-inf"))
        higher = tl.maximum(highest, tl.max(x))
        highest, mass = higher, mass * tl.exp(highest - higher) + tl.sum(tl.exp(x - higher))
    log_mass, own = highest + tl.log(mass), tl.load(row + tl.maximum(target, 0)).to(tl.float32)
    loss = log_mass - (1 - SMOOTHING) * own - SMOOTHING / CHOICES * tl.sum(total)
    tl.store(scores + 2 * token, tl.where(target < 0, 0, loss))
    tl.store(scores + 2 * token + 1, tl.where((target >= 0) & (own >= highest), 1.0, 0.0))
    counted = tl.where(target < 0, 0, CHOICES)
    for first in range(0, WIDTH, SIZE):
        choice = first + tl.arange(0, SIZE)
        x = tl.load(row + choice, choice < WIDTH, 0).to(tl.float32)
        label = tl.where(choice == target, 1 - SMOOTHING, 0.0) + SMOOTHING / CHOICES
        gradient = tl.where(choice < counted, tl.exp(x - log_mass) - label, 0)
        tl.store(d_logits + token * WIDTH + choice, gradient, choice < WIDTH)
