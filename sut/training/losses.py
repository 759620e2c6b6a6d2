"""`cross-entropy per target token + mim_weight · MIM + act_weight · ACT`."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from sut.config import LossConfig
from sut.model import PADDING, ModelOutput, StackOutput, Usage

Scalar = Float[Array, ""]


def cross_entropy(
    logits: Float[Array, "batch length choices"],
    target: Int[Array, "batch length"],
    smoothing: float,
) -> Scalar:
    """The mean over real target tokens. Smoothing spreads its mass evenly over all choices."""
    real = target != PADDING
    picked = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(target, 0))
    uniform = jax.nn.logsumexp(logits, -1) - logits.mean(-1)
    return jnp.where(real, (1 - smoothing) * picked + smoothing * uniform, 0).sum() / _count(real)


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


def act(stack: StackOutput) -> Scalar:
    """The mean over real tokens of the expected depth."""
    return stack.remaining.sum() / _count(stack.mask)


def total_loss(
    output: ModelOutput,
    target: Int[Array, "batch length"],
    config: LossConfig,
    update: Int[Array, ""] | int,
) -> tuple[Scalar, dict[str, Scalar]]:
    """The loss after `update` finished updates, and its unweighted terms."""
    routers = [usage for stack in output.stacks.values() for usage in stack.usage.values()]
    terms = {
        "cross_entropy": cross_entropy(output.logits, target, config.label_smoothing),
        "mim": sum(map(mim, routers), jnp.zeros(())),
        "switch": sum(map(switch, routers), jnp.zeros(())),
        "act": sum(map(act, output.stacks.values()), jnp.zeros(())),
    }
    act_weight = config.act_weight * jnp.minimum(1, (update + 1) / max(config.act_warmup, 1))
    balance = config.mim_weight * terms["mim"] + config.switch_weight * terms["switch"]
    return terms["cross_entropy"] + balance + act_weight * terms["act"], terms


def _mean_by_expert(sums: Float[Array, "*steps experts"], usage: Usage) -> Float[Array, " experts"]:
    return sums.reshape(-1, sums.shape[-1]).sum(0) / _count(usage.tokens)


def _count(items: Array) -> Scalar:
    return jnp.maximum(items.sum(dtype=float), 1)
