"""The learning-rate schedule and the optimisers."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from sut.config import OptimizerConfig
from sut.config.registry import Part
from sut.model.parameters import Role
from sut.model.weights import Weights


def learning_rate(
    config: OptimizerConfig, updates: int, update: Int[Array, ""] | int, delay: float = 0
) -> Float[Array, ""]:
    return config.learning_rate * share_of_peak(config, updates, update, delay)


def share_of_peak(
    config: OptimizerConfig, updates: int, update: Int[Array, ""] | int, delay: float = 0
) -> Float[Array, ""]:
    """After `update` of `updates` updates: a linear warm-up, and then the schedule.

    An extended run warms up again, as if the warm-up had begun `delay` updates late.
    """
    number, warmup = jnp.asarray(update + 1, float), max(config.warmup, 1)
    start = decay_start(config, updates) or warmup
    spent = jnp.clip((number - start) / max(updates + 1 - start, 1), 0, 1)
    decay = {
        "inverse-sqrt": jnp.sqrt(warmup / number),
        "linear": 1 - spent,
        "cosine": (1 + jnp.cos(jnp.pi * spent)) / 2,
        "constant": jnp.ones(()),
        "wsd": 1 - spent,
    }[config.schedule]
    return jnp.minimum((number - delay) / warmup, decay)


def decay_start(config: OptimizerConfig, updates: int) -> int | None:
    """Of `wsd`: the last update that a longer run would have taken at the same rate."""
    if config.schedule != "wsd":
        return None
    return max(updates - round(config.decay_share * updates), 1)


class Optimizer(Part):
    """Gives the direction of each update. Clipping, weight decay and the schedule go round it."""

    kind = "optimizer"
    needs = ("direction",)

    def __init__(self, config: OptimizerConfig) -> None:
        self.config, self.settings = config, config.settings_of(type(self))

    def direction(self, roles: dict[str, Role]) -> optax.GradientTransformation:
        """As Optax's `scale_by_...`, on a flat dictionary of weights that have these roles."""
        raise NotImplementedError


class Adam(Optimizer):
    def direction(self, roles: dict[str, Role]) -> optax.GradientTransformation:
        return optax.scale_by_adam(self.config.beta1, self.config.beta2, self.config.epsilon)


class Muon(Adam):
    """Orthogonalises the update of each hidden matrix, and of each expert by itself.

    It is scaled to the size of Adam's, which the other weights take.
    """

    def direction(self, roles: dict[str, Role]) -> optax.GradientTransformation:
        def last_two_axes(weights: Weights) -> dict[str, optax.contrib.MuonDimensionNumbers]:
            return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), weights)

        muon = optax.chain(
            optax.contrib.scale_by_muon(
                beta=self.config.beta1, weight_dimension_numbers=last_two_axes
            ),
            optax.stateless_with_tree_map(lambda u, _: u * 0.2 * max(u.shape[-2:]) ** 0.5),
        )
        labels = {name: "muon" if role == "hidden" else "adam" for name, role in roles.items()}
        return optax.partition({"adam": super().direction(roles), "muon": muon}, labels)


def make_optimizer(
    config: OptimizerConfig, updates: int, roles: dict[str, Role], delay: float = 0
) -> optax.GradientTransformation:
    """Only `name` affects the layout of the state, so a run can resume with other settings."""
    decays = {name: role != "other" for name, role in roles.items()}
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm or jnp.inf),
        config.part("name")(config).direction(roles),
        optax.add_decayed_weights(config.weight_decay, decays),
        optax.scale_by_learning_rate(lambda done: learning_rate(config, updates, done, delay)),
    )
