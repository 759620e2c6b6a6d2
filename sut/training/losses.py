"""`cross-entropy per target token + mim_weight · MIM + act_weight · ACT`, and optional terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from sut.config import LossConfig
from sut.model import PADDING, ModelOutput, Usage

Scalar = Float[Array, ""]
HINT_GAIN = 3  # Normed states start near ±1, which would be timid logits.


class Mean(NamedTuple):
    total: Scalar
    tokens: Scalar

    @property
    def value(self) -> Scalar:
        return self.total / _count(self.tokens)


class Sums(NamedTuple):
    """All that the loss needs of a batch. Those of its parts add up to those of the whole."""

    cross_entropy: Mean
    routers: list[Usage]
    act: list[Mean]  # For each stack, the expected depth of real tokens.
    hint: Mean | None = None


def cross_entropy(
    logits: Float[Array, "batch length choices"],
    target: Int[Array, "batch length"],
    smoothing: float,
) -> Mean:
    """Over real target tokens. Smoothing spreads its mass evenly over all choices."""
    real = target != PADDING
    picked = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(target, 0))
    uniform = jax.nn.logsumexp(logits, -1) - logits.mean(-1)
    by_token = (1 - smoothing) * picked + smoothing * uniform
    return Mean(jnp.where(real, by_token, 0).sum(), real.sum(dtype=float))


def mim(usage: Usage) -> Scalar:
    """`H(e|x) − H(e)` over all live tokens and steps: `−log E` at best, and 0 at worst."""
    marginal = _mean_by_expert(usage.probability, usage)
    # The floor keeps the gradient finite for an expert whose probability has underflowed.
    marginal_entropy = -(marginal * jnp.log(jnp.maximum(marginal, 1e-30))).sum()
    return usage.entropy.sum() / _count(usage.tokens) - marginal_entropy


def switch(usage: Usage) -> Scalar:
    """The Switch Transformer's balance loss, `E · Σ_e share_e · mean p_e`: 1 when balanced."""
    load = _mean_by_expert(usage.load, usage)
    share = load / _count(load)
    return len(share) * (share * _mean_by_expert(usage.probability, usage)).sum()


def hint(states: Float[Array, "batch length width"], bits: Int[Array, "batch length bits"]) -> Mean:
    """Binary cross-entropy, with the first features of each state as logits. It needs no head."""
    given = bits != PADDING
    by_bit = optax.sigmoid_binary_cross_entropy(HINT_GAIN * states[..., : bits.shape[-1]], bits)
    return Mean(jnp.where(given, by_bit, 0).sum(), given.sum(dtype=float))


def add_up(
    output: ModelOutput,
    target: Int[Array, "batch length"],
    config: LossConfig,
    hints: Int[Array, "batch source_length bits"] | None = None,
) -> Sums:
    stacks = output.stacks.values()
    return Sums(
        cross_entropy(output.logits, target, config.label_smoothing),
        [usage for stack in stacks for usage in stack.usage.values()],
        [Mean(stack.remaining.sum(), stack.mask.sum(dtype=float)) for stack in stacks],
        None if hints is None else hint(output.stacks["encoder"].states, hints),
    )


def total_loss(
    output: ModelOutput,
    target: Int[Array, "batch length"],
    config: LossConfig,
    update: Int[Array, ""] | int,
    hints: Int[Array, "batch source_length bits"] | None = None,
) -> tuple[Scalar, dict[str, Scalar]]:
    """The loss after `update` finished updates, and its unweighted terms."""
    return pooled_loss(add_up(output, target, config, hints), config, update)


def pooled_loss(
    sums: Sums, config: LossConfig, update: Int[Array, ""] | int
) -> tuple[Scalar, dict[str, Scalar]]:
    """`total_loss`, from sums that may come from many devices or microbatches."""
    terms = {
        "cross_entropy": sums.cross_entropy.value,
        "mim": sum(map(mim, sums.routers), jnp.zeros(())),
        "switch": sum(map(switch, sums.routers), jnp.zeros(())),
        "act": sum((depth.value for depth in sums.act), jnp.zeros(())),
    }
    act_weight = config.act_weight * jnp.minimum(1, (update + 1) / max(config.act_warmup, 1))
    balance = config.mim_weight * terms["mim"] + config.switch_weight * terms["switch"]
    loss = terms["cross_entropy"] + balance + act_weight * terms["act"]
    if sums.hint is None:
        return loss, terms
    return loss + config.hint_weight * sums.hint.value, terms | {"hint": sums.hint.value}


def _mean_by_expert(sums: Float[Array, "*steps experts"], usage: Usage) -> Float[Array, " experts"]:
    return sums.reshape(-1, sums.shape[-1]).sum(0) / _count(usage.tokens)


def _count(items: Array) -> Scalar:
    return jnp.maximum(items.sum(dtype=float), 1)
