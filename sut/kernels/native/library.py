"""Building the C++ beside this file on first use, for this CPU and this JAX."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

import jax

from sut.kernels.native.calls import PREFIX
from sut.system.cgroups import cores_in_quota
from sut.system.printable import warn
from sut.system.user_cache import user_cache

_KERNELS = (
    "linear",
    "linear_gradient",
    "attention",
    "attention_gradient",
    "cached_attention",
    "store",
    "rows",
    "allocate",
)
_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fPIC", "-pthread")


@cache
def why_unavailable() -> str | None:
    """Builds and registers the library, once. None means that it is ready."""
    try:
        library = ctypes.CDLL(str(_built()))
    except subprocess.CalledProcessError as error:
        return f"the C++ compiler failed: {error.stderr.strip()[:200]}"
    except OSError as error:
        return f"the C++ library cannot be built or loaded: {error}"
    for target in (PREFIX + kernel for kernel in _KERNELS):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[target]), platform="cpu")
    library.sut_limit_threads(cores_in_quota() or 0)
    return None


@cache
def panel_width() -> int:
    """The columns that this CPU's products take at once."""
    return ctypes.CDLL(str(_built())).sut_panel_width()


@contextmanager
def shared_among(threads: int) -> Iterator[None]:
    """Cut the kernels' work as for this many threads, however many there are. It is for tests."""
    library = ctypes.CDLL(str(_built()))
    library.sut_assume_threads(threads)
    try:
        yield
    finally:
        library.sut_assume_threads(0)


def _built() -> Path:
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    compiler += shlex.split(os.environ.get("SUT_CXXFLAGS", ""))
    # The compiler's macros name its version and the CPU's features. Hosts may share one cache.
    macros = _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    units, headers = (sorted(_SOURCES.glob(f"*.{ending}")) for ending in ("cc", "h"))
    sources = [path.read_text("utf-8") for path in (*units, *headers)]
    identity = repr([compiler, sorted(macros.splitlines()), version("jaxlib"), sources])
    folder, prefix = user_cache() / "native", _digest(identity.encode())

    def name_of(library: Path) -> str:
        """With a checksum, since loading a damaged library kills the process."""
        return f"{prefix}-{_digest(library.read_bytes())}.so"

    for path in sorted(folder.glob(f"{prefix}-*.so")):
        if path.name == name_of(path):
            return path
        warn(f"{path} is damaged, so it is being built again")
        path.unlink(missing_ok=True)
    print("building the CPU kernels, which is needed only once", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "draft.so")
        objects = {str(unit): str(Path(scratch, f"{unit.stem}.o")) for unit in units[::-1]}
        command = [*compiler, "-c", "-isystem", jax.ffi.include_dir()]
        with ThreadPoolExecutor(min(len(units), cores_in_quota() or os.cpu_count() or 1)) as pool:
            list(pool.map(lambda unit: _run([*command, unit, f"-o{objects[unit]}"]), objects))
        _run([*compiler, "-shared", *objects.values(), f"-o{draft}"])
        return draft.replace(folder / name_of(draft))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _run(command: list[str]) -> str:
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout
