"""What each step adds to the weights of a tied block (Bae et al., 2024).

A hidden matrix `W` becomes `W + down · up`. Any other weight, such as a norm's, gets an offset.
Both add nothing at first.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from sut.model.block import Block
from sut.model.experts import ExpertLinear
from sut.model.parameters import Linear, parameter
from sut.model.token_adapters import FactorsByStep, OffsetReader


class LowRank(nnx.Module):
    def __init__(self, matrix: nnx.Param, steps: int, rank: int, rngs: nnx.Rngs) -> None:
        *banks, inputs, outputs = matrix.shape
        *bank_axes, input_axis, output_axis = _axes(matrix)
        rank = min(rank, inputs, outputs)
        down = jax.random.normal(rngs.params(), (steps, *banks, inputs, rank)) * inputs**-0.5
        up = jnp.zeros((steps, *banks, rank, outputs))
        self.down = parameter(down, (None, *bank_axes, input_axis, None), "hidden")
        self.up = parameter(up, (None, *bank_axes, None, output_axis), "hidden")

    def macs(self, top_k: int) -> int:
        _, *banks, inputs, rank = self.down.shape
        return min(top_k, math.prod(banks)) * rank * (inputs + self.up.shape[-1])


class Offset(nnx.Module):
    def __init__(self, weight: nnx.Param, steps: int) -> None:
        self.offset = parameter(jnp.zeros((steps, *weight.shape)), (None, *_axes(weight)))

    def macs(self, top_k: int) -> int:
        return 0


def make_adapters(block: Block, steps: int, rank: int, rngs: nnx.Rngs) -> nnx.Dict:
    """By the name of the weight that each changes."""
    adapters = {}
    for path, weight in nnx.to_flat_state(nnx.state(block, nnx.Param)):
        is_matrix = weight.get_metadata().get("role") == "hidden"
        adapter = LowRank(weight, steps, rank, rngs) if is_matrix else Offset(weight, steps)
        adapters[_name(path)] = adapter
    return nnx.Dict(adapters)


def at_step(block: Block, adapters: nnx.Dict, step: Int[Array, ""] | int) -> Block:
    """A copy of the block as this step has it."""
    block = nnx.clone(block)
    nodes = dict(nnx.iter_graph(block))
    for path, weight in nodes.items():
        if not isinstance(weight, nnx.Param):
            continue
        adapter, layer = adapters[_name(path)], nodes[path[:-1]]
        if isinstance(adapter, Offset):
            weight[...] += adapter.offset[step]
        elif isinstance(layer, Linear | ExpertLinear):
            # Two thin products for each token, so that no step has a matrix of its own to read.
            layer.low_rank = nnx.data((adapter.down[step], adapter.up[step]))
        else:
            weight[...] += adapter.down[step] @ adapter.up[step]
    return block


def at_own_steps(block: Block, adapters: nnx.Dict) -> Block:
    """A copy of the block for an `AtOwnSteps`, whose tokens each take their own step's adapters."""
    block = nnx.clone(block)
    nodes = dict(nnx.iter_graph(block))
    weights = {path: (x, x[...]) for path, x in nodes.items() if isinstance(x, nnx.Param)}
    for path, (weight, _) in weights.items():
        adapter, layer = adapters[_name(path)], nodes[path[:-1]]
        if isinstance(adapter, LowRank) and isinstance(layer, Linear | ExpertLinear):
            bias = None
            if (bias_path := (*path[:-1], "bias")) in weights:
                bias = weights[bias_path][1][None] + adapters[_name(bias_path)].offset[...]
            layer.low_rank = nnx.data(FactorsByStep(adapter.down[...], adapter.up[...], bias))
        else:
            offsets = adapter.offset[...] if isinstance(adapter, Offset) else None
            weight.set_metadata(on_get_value=OffsetReader(_name(path), offsets))
    return block


def _axes(weight: nnx.Param) -> tuple[str | None, ...]:
    return weight.get_metadata().get("logical_axes") or (None,) * len(weight.shape)


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))
