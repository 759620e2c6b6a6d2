"""Going on with plain XLA where an accelerator's kernels cannot compile or give wrong numbers."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax

from sut import kernels
from sut.config import ModelConfig
from sut.doctor.comparing import SHAPE, examine
from sut.errors import UserError, first_line
from sut.parallel import hosts
from sut.system.printable import warn

LONG_SHAPE = (2, 1100)  # Past 1,024 tokens, attention takes other routes.

T = TypeVar("T")
_passed: set[ModelConfig] = set()


def check_kernels(config: ModelConfig, *, training: bool) -> None:
    """The doctor's checks of what this model uses. If one fails on any host, all fall back."""
    name = kernels.resolve_kernels(config.kernels)
    config = config.model_copy(update={"kernels": name})
    if not _has_own_kernels(name) or config in _passed:
        return
    as_run = config if training else config.model_copy(update={"dropout": 0.0})
    check = partial(examine, as_run, kernels.select_kernels(name), gradients=training)
    findings = [x for shape, names in _used(config).items() for x in check(names, shape)]
    problems = [f"{finding.check}: {finding.problem}" for finding in findings if finding.problem]
    if hosts.any_host(bool(problems)):
        _give_up(name)
        _say(name, problems[0] if problems else "on another host")
    elif training:
        _passed.add(config)


def compiled(build: Callable[[], T], name: str) -> T:
    """`build()`, which compiles a program on the back end `name`, or else on plain XLA.

    The checks cannot try every shape, and a new one may need a kernel that does not compile.
    """
    try:
        return build()
    except Exception as error:  # Compilers and drivers fail in many ways.
        if isinstance(error, UserError | MemoryError) or not _has_own_kernels(name):
            raise
        _give_up(name)
        try:
            program = build()
        except Exception:  # So the fault was not in the kernels.
            kernels.failed.remove(name)
            raise error from None
        _say(name, f"{type(error).__name__}: {first_line(error)}")
        return program


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _has_own_kernels(name: str) -> bool:
    return on_accelerator() and name not in kernels.PLAIN_XLA


def _used(config: ModelConfig) -> dict[tuple[int, int], list[str]]:
    """The checks to run at each shape."""
    optional = {
        "cross_attention": config.layout == "encoder-decoder",
        "halting": config.halting,
        "decoding": "decoder" in config.stacks,
    }
    names = ["feed_forward", "self_attention", *(name for name, used in optional.items() if used)]
    return {SHAPE: names, LONG_SHAPE: ["self_attention"]}


def _give_up(name: str) -> None:
    kernels.failed.add(name)
    jax.clear_caches()  # They hold traces with the kernels in them.


def _say(name: str, problem: str) -> None:
    if hosts.is_leader():
        warn(
            f"the {name} kernels failed on this device ({problem}), so this goes on in plain XLA "
            f"(model.kernels={kernels.FALLBACK}), which is slower. `sut doctor` says more."
        )
