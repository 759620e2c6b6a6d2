"""The parts that a config can choose by name: ours, and those that users register."""

import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from sut.config.part_settings import BUILT_IN_SETTINGS
from sut.config.plugins import load_entry_points
from sut.config.section import Section
from sut.config.sources import hash_source
from sut.errors import UserError, quote

if TYPE_CHECKING:
    from sut.config.schema import Config

# By kind and name. Each is imported when it is first needed, so that a name needs no JAX.
BUILT_IN = {
    "block": {"standard": "sut.model.block:Block"},
    "attention sublayer": {"standard": "sut.model.attention.layer:Attention"},
    "feed-forward sublayer": {"standard": "sut.model.feed_forward:FeedForward"},
    "router": {
        "mlp": "sut.model.router:Router",
        "linear": "sut.model.router:LinearRouter",
        "sigmoid": "sut.model.router:SigmoidRouter",
    },
    "halting rule": {
        "stick-breaking": "sut.model.halting.rules:StickBreaking",
        "act": "sut.model.halting.rules:AdaptiveComputationTime",
        "ponder": "sut.model.halting.rules:PonderNet",
        "confidence": "sut.model.halting.rules:Confidence",
        "convergence": "sut.model.halting.rules:Convergence",
    },
    "norm": {"layer": "sut.model.norms:LayerNorm", "rms": "sut.model.norms:RMSNorm"},
    "activation": {
        "gelu": "sut.model.activations:Gelu",
        "relu": "sut.model.activations:Relu",
        "swiglu": "sut.model.activations:SwiGlu",
    },
    "position scheme": {
        "relative": "sut.model.attention.positions:Relative",
        "rotary": "sut.model.attention.positions:Rotary",
        "grid": "sut.model.attention.positions:Grid",
        "geometric": "sut.model.attention.geometric:Geometric",
        "none": "sut.model.attention.positions:PositionScheme",
    },
    "injection": {
        "none": "sut.model.step_inputs:Injection",
        "add": "sut.model.step_inputs:AddedInput",
    },
    "step embedding": {
        "none": "sut.model.step_inputs:StepEmbedding",
        "sinusoidal": "sut.model.step_inputs:SinusoidalSteps",
        "learned": "sut.model.step_inputs:LearnedSteps",
    },
    "gate": {"none": "sut.model.gates:Gate", "copy-gate": "sut.model.gates:CopyGate"},
    "pair encoder": {"joint": "sut.model.pairs:PairEncoder", "siamese": "sut.model.pairs:Siamese"},
    "depth sampler": {
        "fixed": "sut.model.depth:FixedDepth",
        "uniform": "sut.model.depth:UniformDepth",
        "poisson": "sut.model.depth:PoissonDepth",
    },
    "task": {
        "logic": "sut.tasks.logic.task:LogicTask",
        "translation": "sut.tasks.translation:TranslationTask",
        "seq2seq": "sut.tasks.seq2seq:Seq2SeqTask",
        "classification": "sut.tasks.classification:ClassificationTask",
        "tagging": "sut.tasks.tagging:TaggingTask",
        "sudoku": "sut.tasks.sudoku.task:SudokuTask",
        "cfq": "sut.tasks.cfq.task:CfqTask",
        "scan": "sut.tasks.scan:ScanTask",
        "language": "sut.tasks.language:LanguageTask",
        "copy": "sut.tasks.synthetic.copy:CopyTask",
        "automaton": "sut.tasks.synthetic.state_tracking:StateTrackingTask",
        "connectivity": "sut.tasks.synthetic.connectivity:ConnectivityTask",
        "lookup": "sut.tasks.synthetic.lookup:LookupTask",
    },
    "extra loss": {
        "crossed-pairs": "sut.tasks.logic.crossed_pairs:CrossedPairs",
        "correctness": "sut.training.losses:Correctness",
    },
    "optimizer": {"adam": "sut.training.optimizer:Adam", "muon": "sut.training.optimizer:Muon"},
    "tracker": {
        "tensorboard": "sut.training.trackers:TensorBoard",
        "wandb": "sut.training.weights_and_biases:WeightsAndBiases",
    },
}
_registered: dict[str, dict[str, type["Part"]]] = {kind: {} for kind in BUILT_IN}
_history: list[str] = []
_sources: dict[type["Part"], str] = {}  # As they were when imported. A file may be edited later.


class Part:
    """Something that a config chooses by name. A nested `Settings` class gives it its own keys."""

    kind: ClassVar[str]
    Settings: ClassVar[Any] = Section
    needs: ClassVar[Sequence[str]] = ()  # The methods that a part must give. `a|b` is either.

    @classmethod
    def check(cls, config: "Config") -> None:
        """Raise a `ValueError` if the part cannot work with the rest of this config."""


PartT = TypeVar("PartT", bound=type[Part])


def register(name: str) -> Callable[[PartT], PartT]:
    """A class decorator. The part's base class says which keys can then take this name."""
    if not isinstance(name, str):
        raise UserError('give the part a name, as in @register("my-router").')
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name) or name.lower() in ("none", "null"):
        raise UserError(f"{quote(name)} cannot name a part. Use letters, digits, - and _.")

    def add(part: PartT) -> PartT:
        if not (isinstance(part, type) and issubclass(part, Part) and hasattr(part, "kind")):
            raise UserError(f"{name} is no part. Derive it from a base class in sut.parts.")
        if not (isinstance(part.Settings, type) and issubclass(part.Settings, Section)):
            raise UserError(f"the Settings of {name} must derive from sut.parts.Section.")
        _require_methods(name, part)
        # Running a notebook's cell again defines the same class anew.
        other = _registered[part.kind].get(name, part)
        if name in BUILT_IN[part.kind] or other.__qualname__ != part.__qualname__:
            raise UserError(f"there is already a {part.kind} called {name}. Choose another name.")
        _registered[part.kind][name] = part
        _sources[part] = hash_source(part)
        _history.append(name)
        return part

    return add


def _require_methods(name: str, part: type[Part]) -> None:
    """A method under a wrong name would leave the base class's in its place, without a word."""
    base = next(x for x in part.__mro__ if "needs" in vars(x))
    for need in part.needs:
        if all(getattr(part, x) is getattr(base, x) for x in need.split("|")):
            methods = " or ".join(need.split("|"))
            raise UserError(
                f"the {part.kind} {name} has no method {methods} of its own. Write one."
            )


def generation() -> int:
    """Changes whenever a part is registered, so that what was worked out from one can be redone."""
    return len(_history)


def exists(kind: str, name: str) -> bool:
    if name not in _names(kind):
        load_entry_points()  # All that are installed, so that a name never chooses code to run.
    return name in _names(kind)


def find(kind: str, name: str) -> Any:
    require(kind, name)
    return _registered[kind].get(name) or resolve_name(BUILT_IN[kind][name])


def source_hash(kind: str, name: str) -> str:
    """Of a user's own part."""
    return _sources[find(kind, name)]


def settings(kind: str, name: str) -> type[Section]:
    """A part's `Settings`. Unlike `find`, this imports no built-in part."""
    if name in BUILT_IN[kind]:
        return BUILT_IN_SETTINGS.get((kind, name), Section)
    return find(kind, name).Settings


def require(kind: str, name: str) -> str:
    """For pydantic, which takes a `ValueError` as a fault in the value."""
    if exists(kind, name):
        return name
    known = _names(kind)
    guess = "".join(f"Did you mean {x}? " for x in get_close_matches(name.lower()[:100], known, 1))
    choice = f"Choose from {', '.join(known)}. " if known else ""
    raise ValueError(
        f"No {kind} of that name is registered. {guess}{choice}For one of your own, put "
        "@register on its class, and give --plugin FILE, install its package or import it first"
    )


def _names(kind: str) -> list[str]:
    return [*BUILT_IN[kind], *_registered[kind]]
