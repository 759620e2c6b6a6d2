"""State: the variables of a model that are no `nnx.Param`, and so are not trained by gradient.

They lie among the weights. The forward pass only reads them, and gives sums. Once those of all
devices and microbatches are added up, each part's `update_state` takes its own.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from sut.config import LossConfig
from sut.errors import UserError
from sut.model.extra_loss import ForwardPass
from sut.model.parameters import Axes, parameter
from sut.model.part import ModelPart
from sut.model.router import TopKRouter, Usage
from sut.model.transformer import Transformer
from sut.model.weights import Weights, dotted, parameters_of, state_of, weights_of, with_weights

StateSums = dict[str, dict[str, PyTree]]  # By the path of a part, and then by what takes them.


def variable(value: Array, axes: Axes = ()) -> nnx.Variable:
    """State that is sharded as a parameter is. A plain `nnx.Variable` is whole on each device."""
    return nnx.Variable(value, logical_axes=parameter(value, axes).logical_axes)


def state_sums(forward: ForwardPass) -> StateSums:
    found: StateSums = {}
    for path, part in _parts_with_state(forward.model):
        sums = found[dotted(path)] = {"own": part.state_sums(forward)}
        if isinstance(part, TopKRouter) and (part.config.selection_bias or sums["own"] is None):
            sums["usage"] = _usage(forward, path)
    return jax.tree.map(_addable, jax.lax.stop_gradient(found))


def next_state(model: Transformer, weights: Weights, sums: StateSums, loss: LossConfig) -> Weights:
    """The state after an update, from the whole batch's sums."""
    model = with_weights(model, weights, writable=True)
    for path, part in _parts_with_state(model):
        own, usage = sums[dotted(path)]["own"], sums[dotted(path)].get("usage")
        if usage and isinstance(part, TopKRouter) and loss.balance == "bias":
            part.rebalance(usage, loss.bias_rate)
        part.update_state(usage if own is None else own)
    new, old, trained = weights_of(model), weights, parameters_of(model)
    for name in new:
        if name not in old or jnp.shape(new[name]) != old[name].shape:
            raise UserError(
                f"update_state gives {name} another shape than setup did. Correct the method."
            )
        if name in trained and new[name] is not old[name]:
            raise UserError(
                f"update_state assigns to {name}, which is an nnx.Param and so is trained by "
                "gradient. Make it an nnx.Variable."
            )
    return {name: jnp.asarray(x, old[name].dtype) for name, x in state_of(model).items()}


def _parts_with_state(model: Transformer) -> Iterator[tuple[tuple[object, ...], ModelPart]]:
    names = list(state_of(model))
    for path, part in nnx.iter_graph(model) if names else ():
        if isinstance(part, ModelPart) and any(x.startswith(f"{dotted(path)}.") for x in names):
            yield path, part


def _usage(forward: ForwardPass, path: tuple[object, ...]) -> Usage:
    """A stack names each router after its block, and the sublayer that holds it."""
    stack, blocks, number, sublayer = map(str, (*path, "", "")[:4])
    if blocks in ("prelude", "blocks", "coda"):
        prefixes = list(getattr(forward.model, stack).named(blocks.replace("blocks", "group")))
        if usage := forward.stacks[stack].usage.get(prefixes[int(number)] + sublayer):
            return usage
    raise UserError(
        f"the router {dotted(path)} has state, but its usage is not known. Keep it in a "
        "sublayer that returns its Routing."
    )


def _addable(x: Array) -> Array:
    """Adding flags would only tell whether any is set."""
    return x.astype(int) if x.dtype == bool else x
