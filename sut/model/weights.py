"""A module's weights as one flat dictionary: the form that is optimised and stored.

They are its parameters, which gradients train, and its state, which is any other variable.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

from flax import nnx
from flax.errors import TraceContextError
from jaxtyping import Array, Float

from sut.config import ModelConfig
from sut.config.registry import generation
from sut.errors import UserError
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
    return _values(nnx.state(module))


def parameters_of(module: nnx.Module) -> Weights:
    return _values(nnx.state(module, nnx.Param))


def state_of(module: nnx.Module) -> Weights:
    return _values(nnx.state(module, nnx.Not(nnx.Param)))


def count_parameters(module: nnx.Module) -> int:
    return sum(x.size for x in parameters_of(module).values())


def roles_of(module: nnx.Module) -> dict[str, Role]:
    return _metadata(module, "role", "other")


def axes_of(module: nnx.Module) -> dict[str, Axes]:
    return _metadata(module, "logical_axes", ())


def with_weights(module: ModuleT, weights: Weights, writable: bool = False) -> ModuleT:
    """A copy of `module` that holds `weights`. Its state is only to be read, unless `writable`."""

    def holding(leaf: nnx.Variable, name: str) -> nnx.Variable:
        if isinstance(leaf, nnx.Param):
            return leaf.replace(weights[name])
        return leaf.replace(weights[name], on_set_value=_Guard(name, writable))

    graph, state = nnx.split(module)
    leaves = [(path, holding(leaf, dotted(path))) for path, leaf in nnx.to_flat_state(state)]
    return nnx.merge(graph, nnx.from_flat_state(leaves))


@contextmanager
def refusing_assignments() -> Iterator[None]:
    """For a forward pass, in which Flax objects to a new attribute or parameter too."""
    try:
        yield
    except TraceContextError:
        _refuse("an attribute or a parameter")


def dotted(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))


def _metadata(module: nnx.Module, key: str, default: Any) -> dict[str, Any]:
    leaves = nnx.to_flat_state(nnx.state(module))
    return {dotted(path): leaf.get_metadata().get(key, default) for path, leaf in leaves}


def _values(state: nnx.State) -> Weights:
    return {dotted(path): leaf.get_value() for path, leaf in nnx.to_flat_state(state)}


@dataclass(frozen=True)
class _Guard:
    """Flax calls it at each assignment. In a forward pass, that would be lost without a word."""

    name: str = field(compare=False)
    writable: bool

    def __call__(self, _: nnx.Variable, value: Any) -> Any:
        return value if self.writable else _refuse(self.name)


def _refuse(name: str) -> NoReturn:
    raise UserError(
        f"a part assigns to {name} in the forward pass, which may only read it. Keep such state "
        "in an nnx.Variable, and assign to it in the part's method update_state(self, sums)."
    )
