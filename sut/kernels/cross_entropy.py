"""The cross-entropy of each token, as an equation that back ends may fuse."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Logits = Float[Array, "*tokens choices"]
Target = Int[Array, "*tokens"]
ByToken = Float[Array, "*tokens"]


def summed_scores(
    smoothing: float, logits: Logits, target: Target, counted: Bool[Array, "*tokens"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    loss, correct = score_tokens(smoothing, jnp.where(counted[..., None], logits, 0), target)
    return loss.sum(where=counted), correct.sum(where=counted)


def score_tokens(smoothing: float, logits: Logits, target: Target) -> tuple[ByToken, ByToken]:
    """Each token's loss, and 1 where its target is the likeliest choice."""
    logits = logits.astype(float)
    # A maximum costs XLA far less than an argmax.
    is_correct = target_logits(logits, target) >= logits.max(-1)
    return token_losses(logits, target, smoothing), is_correct.astype(float)


def token_losses(logits: Logits, target: Target, smoothing: float) -> ByToken:
    """Smoothing spreads its mass evenly over all choices."""
    expected = (1 - smoothing) * target_logits(logits, target) + smoothing * logits.mean(-1)
    return jax.nn.logsumexp(logits, -1) - expected


def target_logits(logits: Logits, target: Target) -> ByToken:
    """A masked sum, because the gradient of a gather is a scatter, which fuses with nothing."""
    choice = jax.lax.broadcast_to_rank(jnp.arange(logits.shape[-1]), logits.ndim)
    return jnp.where(choice == target[..., None], logits, 0).sum(-1)
