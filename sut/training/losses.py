"""`cross-entropy per target token + mim_weight · MIM + act_weight · ACT`, and optional terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from sut.config import Config, LossConfig
from sut.config.part_settings import CorrectnessSettings
from sut.errors import UserError
from sut.kernels.cross_entropy import token_losses
from sut.model import PADDING, ModelOutput, StackOutput, Transformer, Usage
from sut.model.extra_loss import BatchLoss, ExtraLoss, ForwardPass, Mean, Scalar, Update
from sut.model.halting.rules import TINY
from sut.training.metrics import OWN_NAMES

# The sums that each term of the loss needs. They add up over devices and microbatches.
Sums = dict[str, PyTree]


class Share(NamedTuple):
    """Which of a batch's equal parts a forward pass took."""

    number: Int[Array, ""]
    parts: int

    def placed(self, x: Float[Array, " rows *rest"]) -> Float[Array, " batch *rest"]:
        """This part's rows among zeros, so that adding up all parts gives the whole batch."""
        whole = jnp.zeros((self.parts, *x.shape), x.dtype).at[self.number].set(x)
        return whole.reshape(-1, *x.shape[1:])


class Objective:
    """The cross-entropy, the paper's two terms, the task's own terms, and `loss.extra`."""

    def __init__(self, config: LossConfig, offers: Mapping[str, ExtraLoss] | None = None) -> None:
        self.terms = {"mim": Mim(config), "switch": Switch(config), "act": HaltingCost(config)}
        chosen = {name: part(config) for name, part in config.parts("extra").items()}
        for name, term in [*(offers or {}).items(), *chosen.items()]:
            if name in (*self.terms, *OWN_NAMES):
                raise UserError(f"the log already has a field called {name}. Rename that loss.")
            self.terms[name] = term
        self.needs_hidden_states = any(term.needs_hidden_states for term in self.terms.values())
        self.batch_terms = {name: x for name, x in self.terms.items() if isinstance(x, BatchLoss)}

    def sums(self, cross_entropy: Mean, forward: ForwardPass, share: Share | None = None) -> Sums:
        """With a `share`, the totals of all shares must then be `completed`."""
        sums = {
            name: jax.tree.map(share.placed, self.batch_terms[name].features(forward))
            if share and name in self.batch_terms
            else term.sums(forward)
            for name, term in self.terms.items()
        }
        # Gradients flow back through the sums, so a count of tokens must be a float too.
        return jax.tree.map(
            lambda x: jnp.asarray(x, float), sums | {"cross_entropy": cross_entropy}
        )

    def completed(self, totals: Sums, model: Transformer) -> Sums:
        """With the sums of each term that compares rows, in the place of its features."""
        terms = self.batch_terms.items()
        return totals | {name: term.batch_sums(totals[name], model) for name, term in terms}

    def __call__(self, sums: Sums, update: Update) -> tuple[Scalar, dict[str, Scalar]]:
        """The loss after `update` finished updates, and its unweighted terms."""
        loss = sums["cross_entropy"].value
        values = {"cross_entropy": loss}
        for name, term in self.terms.items():
            values[name] = term.value(sums[name])
            # A term that is only logged must stay out, or microbatches would wait for its sums.
            if isinstance(weight := term.weight(update), jax.Array) or weight:
                loss += weight * values[name]
        return loss, values


class Mim(ExtraLoss):
    def sums(self, forward: ForwardPass) -> list[Usage]:
        return [usage for stack in forward.stacks.values() for usage in stack.usage.values()]

    def value(self, sums: list[Usage]) -> Scalar:
        return sum(map(mim, sums), jnp.zeros(()))

    def weight(self, update: Update) -> float:
        return self.config.mim_weight if self.config.balance == "mim" else 0.0


class Switch(Mim):
    def value(self, sums: list[Usage]) -> Scalar:
        return sum(map(switch, sums), jnp.zeros(()))

    def weight(self, update: Update) -> float:
        return self.config.switch_weight


class HaltingCost(ExtraLoss):
    """ACT: for each stack, the mean over real tokens of the halting rule's cost.

    A fixed price for a step tends to end with all tokens halting at once, or none. The distance
    from `loss.act_target` pulls the mean back from either side.
    """

    def sums(self, forward: ForwardPass) -> list[Mean]:
        def mean(stack: StackOutput) -> Mean:
            cost = stack.remaining.sum(0) if stack.cost is None else stack.cost
            # A user's rule may charge for padding, and a mesh adds rows of it.
            return Mean(jnp.where(stack.mask, cost, 0).sum(), stack.mask.sum(dtype=float))

        return list(map(mean, forward.stacks.values()))

    def value(self, sums: list[Mean]) -> Scalar:
        target = self.config.act_target
        costs = (cost.value if target is None else (cost.value - target) ** 2 for cost in sums)
        return sum(costs, jnp.zeros(()))

    def weight(self, update: Update) -> Scalar:
        warmed = jnp.minimum(1, (update + 1) / max(self.config.act_warmup, 1))
        return self.config.act_weight * warmed


class Correctness(ExtraLoss):
    """Binary cross-entropy: what remains at a token's last step is its chance of being wrong."""

    Settings = CorrectnessSettings  # type: ignore[assignment]

    @classmethod
    def check(cls, config: Config) -> None:
        if config.model.layout != "tagger":
            raise ValueError(
                "loss.extra=correctness needs an answer at each token. Set model.layout=tagger"
            )

    def sums(self, forward: ForwardPass) -> Mean:
        stack = forward.stacks["encoder"]
        if not (forward.model.config.halting and stack.end):
            return Mean(jnp.zeros(()), jnp.zeros(()))
        is_right = forward.model.classifier(stack.states).argmax(-1) == forward.target
        log_wrong = jnp.where(stack.mask, stack.end.log_remaining, -1)
        log_right = jnp.log(TINY - jnp.expm1(log_wrong))
        total = -jnp.where(is_right, log_right, log_wrong).sum(where=stack.mask)
        return Mean(total, stack.mask.sum(dtype=float))


def cross_entropy(
    logits: Float[Array, "batch length choices"],
    target: Int[Array, "batch length"],
    smoothing: float,
    weights: Float[Array, "batch length"] | float = 1.0,
) -> Mean:
    """Summed over the target tokens that are not padding."""
    real = target != PADDING
    by_token = token_losses(logits, target, smoothing)
    return Mean(jnp.where(real, weights * by_token, 0).sum(), real.sum(dtype=float))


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


def total_loss(
    output: ModelOutput, target: Int[Array, "batch length"], config: LossConfig, update: Update
) -> tuple[Scalar, dict[str, Scalar]]:
    """The paper's loss after `update` finished updates, and its unweighted terms."""
    if config.extra:
        raise ValueError("loss.extra needs the model and the source. Call Objective instead")
    if output.exits is None:
        found = cross_entropy(output.logits, target, config.label_smoothing)
    else:
        by_step = jax.vmap(lambda x, p: cross_entropy(x, target, config.label_smoothing, p))
        totals, tokens = by_step(*output.exits)
        found = Mean(totals.sum(), tokens[0])
    unused: Any = None
    objective = Objective(config)
    return objective(
        objective.sums(found, ForwardPass(output.stacks, unused, target, unused)), update
    )


def _mean_by_expert(sums: Float[Array, "*steps experts"], usage: Usage) -> Float[Array, " experts"]:
    return sums.reshape(-1, sums.shape[-1]).sum(0) / _count(usage.tokens)


def _count(items: Array) -> Scalar:
    return jnp.maximum(items.sum(dtype=float), 1)
