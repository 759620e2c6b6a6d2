"""Building the C++ beside this file on first use, for this CPU and this JAX."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import jax

from sut.user_cache import user_cache

TARGETS = ("sut_experts_forward", "sut_experts_backward")
_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fPIC", "-pthread", "-w")


@cache
def why_unavailable() -> str | None:
    """Builds and registers the library, once. None means that it is ready."""
    try:
        library = ctypes.CDLL(str(_built()))
    except subprocess.CalledProcessError as error:
        return f"the C++ compiler failed: {error.stderr.strip()[:200]}"
    except OSError as error:
        return f"the C++ library cannot be built or loaded: {error}"
    for target in TARGETS:
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[target]), platform="cpu")
    return None


def _built() -> Path:
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    # The compiler's macros name its version and the CPU's features. Hosts may share one cache.
    macros = _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [(_SOURCES / name).read_text("utf-8") for name in ("experts.cc", "products.h")]
    identity = repr([compiler, sorted(macros.splitlines()), version("jaxlib"), sources])
    path = user_cache() / "native" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        print("building the CPU kernels, which is needed only once", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft, source = Path(scratch, path.name), _SOURCES / "experts.cc"
            _run([*compiler, "-shared", f"-I{jax.ffi.include_dir()}", str(source), f"-o{draft}"])
            draft.replace(path)
    return path


def _run(command: list[str]) -> str:
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout
