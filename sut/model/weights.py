"""A module's weights as one flat dictionary: the form that is optimised and stored."""

from typing import TypeVar

from flax import nnx
from jaxtyping import Array, Float

from sut.config import ModelConfig
from sut.model.transformer import Symbols, Transformer

Weights = dict[str, Float[Array, "..."]]
ModuleT = TypeVar("ModuleT", bound=nnx.Module)


def blueprint(config: ModelConfig, symbols: Symbols) -> Transformer:
    """The model with shapes in place of weights. Nothing is allocated."""
    return nnx.eval_shape(lambda: Transformer(config, symbols, rngs=nnx.Rngs(0)))


def weights_of(module: nnx.Module) -> Weights:
    return {_name(path): leaf.get_value() for path, leaf in nnx.to_flat_state(nnx.state(module))}


def with_weights(module: ModuleT, weights: Weights) -> ModuleT:
    """A copy of `module` that holds `weights`."""
    graph, state = nnx.split(module)
    leaves = [(path, leaf.replace(weights[_name(path)])) for path, leaf in nnx.to_flat_state(state)]
    return nnx.merge(graph, nnx.from_flat_state(leaves))


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))
