"""A module's weights as one flat dictionary: the form that is optimised and stored."""

from functools import lru_cache
from typing import Any, TypeVar

from flax import nnx
from jaxtyping import Array, Float

from sut.config import ModelConfig
from sut.config.registry import generation
from sut.model.parameters import Axes, Role
from sut.model.transformer import Transformer, VocabSpec

Weights = dict[str, Float[Array, "..."]]
ModuleT = TypeVar("ModuleT", bound=nnx.Module)


def abstract_model(config: ModelConfig, symbols: VocabSpec) -> Transformer:
    """The model with shapes in place of weights. Nothing is allocated."""
    return nnx.clone(_abstract_model(config, symbols, generation()))


@lru_cache(maxsize=8)
def _abstract_model(config: ModelConfig, symbols: VocabSpec, _generation: int) -> Transformer:
    """Cached, because every program needs it and tracing is slow."""
    return nnx.eval_shape(lambda: Transformer(config, symbols, rngs=nnx.Rngs(0)))


def weights_of(module: nnx.Module) -> Weights:
    return {_name(path): leaf.get_value() for path, leaf in nnx.to_flat_state(nnx.state(module))}


def roles_of(module: nnx.Module) -> dict[str, Role]:
    return _metadata(module, "role", "other")


def axes_of(module: nnx.Module) -> dict[str, Axes]:
    return _metadata(module, "logical_axes", ())


def with_weights(module: ModuleT, weights: Weights) -> ModuleT:
    """A copy of `module` that holds `weights`."""
    graph, state = nnx.split(module)
    leaves = [(path, leaf.replace(weights[_name(path)])) for path, leaf in nnx.to_flat_state(state)]
    return nnx.merge(graph, nnx.from_flat_state(leaves))


def cast_hidden_matrices(model: Transformer) -> Transformer:
    """With each hidden matrix already in the type of its products. XLA would cast at each use."""
    weights = weights_of(model)
    for name, role in roles_of(model).items():
        if role == "hidden":
            weights[name] = weights[name].astype(model.config.dtype)
    return with_weights(model, weights)


def _metadata(module: nnx.Module, key: str, default: Any) -> dict[str, Any]:
    leaves = nnx.to_flat_state(nnx.state(module))
    return {_name(path): leaf.get_metadata().get(key, default) for path, leaf in leaves}


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))
