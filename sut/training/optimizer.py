"""The learning-rate schedule and the optimiser."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from sut.config import OptimizerConfig
from sut.model.weights import Weights


def learning_rate(
    config: OptimizerConfig, updates: int, update: Int[Array, ""] | int
) -> Float[Array, ""]:
    """The rate after `update` of `updates` updates: a linear warm-up, then the schedule."""
    number, warmup = jnp.asarray(update + 1, float), max(config.warmup, 1)
    spent = jnp.clip((number - warmup) / max(updates + 1 - warmup, 1), 0, 1)
    decay = {
        "inverse-sqrt": jnp.sqrt(warmup / number),
        "linear": 1 - spent,
        "cosine": (1 + jnp.cos(jnp.pi * spent)) / 2,
        "constant": jnp.ones(()),
    }[config.schedule]
    return config.learning_rate * jnp.minimum(number / warmup, decay)


def make_optimizer(config: OptimizerConfig, updates: int) -> optax.GradientTransformation:
    """Only `name` affects the layout of the state, so a run can resume with other settings."""
    direction = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    if config.name == "muon":
        direction = optax.partition({"adam": direction, "muon": _muon(config)}, _muon_or_adam)
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm or jnp.inf),
        direction,
        optax.add_decayed_weights(config.weight_decay, _is_matrix),
        optax.scale_by_learning_rate(lambda update: learning_rate(config, updates, update)),
    )


def _muon(config: OptimizerConfig) -> optax.GradientTransformation:
    """Orthogonalises each expert's update by itself, and scales it to the size of Adam's."""

    def last_two_axes(weights: Weights) -> dict[str, optax.contrib.MuonDimensionNumbers]:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), weights)

    return optax.chain(
        optax.contrib.scale_by_muon(beta=config.beta1, weight_dimension_numbers=last_two_axes),
        optax.stateless_with_tree_map(lambda u, _: u * 0.2 * max(u.shape[-2:]) ** 0.5),
    )


def _is_matrix(weights: Weights) -> dict[str, bool]:
    return {name: name.endswith(".kernel") for name in weights}


def _muon_or_adam(weights: Weights) -> dict[str, str]:
    """Muon is for hidden matrices, not for those that give logits."""
    logits = ("router.out.kernel", "head.out.kernel", "classifier.kernel")
    return {
        name: "muon" if is_matrix and not name.endswith(logits) else "adam"
        for name, is_matrix in _is_matrix(weights).items()
    }
