"""What a container or a Slurm job may use. XLA heeds a process's affinity, but not its quota."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cores_in_quota(root: Path = Path("/")) -> int | None:
    """By the tightest of the control groups that hold this process, or None if none has a limit."""
    quotas = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((math.ceil(quota / period) for quota, period in quotas), default=None)


def memory_limit(root: Path = Path("/")) -> int | None:
    """In bytes, likewise."""
    limits = _limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min((limit for (limit,) in limits), default=None)


def _limits(root: Path, controller: str, *versions: list[str]) -> Iterator[list[int]]:
    """The numbers in each version's files. No limit is written "max", or as a negative number."""
    for group in _groups(root, controller):
        for names in versions:
            with suppress(OSError, ValueError):
                numbers = [int(x) for name in names for x in (group / name).read_text().split()]
                if min(numbers) > 0:
                    yield numbers


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of this process's group, and of each above it that can be seen from here."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, own = line.split(":", 2)
        if controllers and controller not in controllers.split(","):  # Version 2 names none.
            continue
        for top, mount in _mounts(root, controller if controllers else ""):
            inner = Path(own).relative_to(top) if Path(own).is_relative_to(top) else Path()
            yield from (root / mount.lstrip("/") / group for group in (inner, *inner.parents))


def _mounts(root: Path, controller: str) -> list[tuple[str, str]]:
    """Which group is mounted, and where. A container often sees only its own part of the tree."""
    found = []
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, source = (part.split(" ") for part in line.partition(" - "))
        holds = source[0] == "cgroup" and controller in source[-1].split(",")
        if holds if controller else source[0] == "cgroup2":
            found.append((mount[3], mount[4]))
    return found or [("/", f"/sys/fs/cgroup/{controller}")]


def _lines(path: Path) -> list[str]:
    with suppress(OSError):  # Only Linux has these files.
        return path.read_text(errors="surrogateescape").splitlines()
    return []
