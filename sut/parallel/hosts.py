"""Several processes as one program, through `jax.distributed`. Host 0 leads: it alone writes."""

import os
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from sut.errors import DivergedError, StoppedError, UserError

# JAX's names for its ways of finding the hosts. Cloud TPU has two, and JAX tells them apart.
_DETECTION = {None: "deactivate", "slurm": "slurm", "tpu": None}


class Cluster(NamedTuple):
    """Either the `kind` of cluster to ask, or the other hosts' whereabouts in full."""

    kind: str | None = None
    coordinator: str | None = None  # The leader's HOST:PORT.
    hosts: int | None = None
    host_id: int | None = None
    timeout: int = 60  # Seconds without a heartbeat after which a host counts as lost.


def is_leader() -> bool:
    return jax.process_index() == 0


@contextmanager
def joined(cluster: Cluster) -> Iterator[None]:
    """Work with the other hosts, if there are any. Nothing may have used a device before this."""
    if not (cluster.kind or cluster.coordinator):
        yield
        return
    _connect(cluster)
    try:
        yield
    except (UserError, DivergedError, StoppedError):
        raise
    except Exception:  # A lost host shows as many kinds, from XLA, Orbax and NumPy.
        traceback.print_exc()
        advice = "If another host was lost, the same command on each resumes."
        print(f"sut: error: host {jax.process_index()} cannot go on. {advice}", file=sys.stderr)
        os._exit(1)  # An orderly exit would wait for the lost host.


@contextmanager
def all_or_none() -> Iterator[None]:
    """A mistake that one host meets in the block stops them all. The block must not communicate."""
    try:
        yield
    except UserError:
        _any_host(True)
        raise
    _agree()


@contextmanager
def leader_first() -> Iterator[None]:
    """`all_or_none`, where the others start the block once the leader has finished it."""
    if not is_leader():
        _agree()
    with all_or_none():
        yield
    if is_leader():
        _agree()


def require_same(settings: object) -> None:
    own = np.uint32(zlib.crc32(repr(settings).encode()))
    if jax.process_count() > 1 and (multihost_utils.process_allgather(own) != own).any():
        raise UserError("the hosts were given different settings. Give all one command.")


def _agree() -> None:
    if _any_host(False):
        raise UserError("another host refused the command. Its own output says why.")


def _any_host(flag: bool) -> bool:
    return jax.process_count() > 1 and bool(multihost_utils.process_allgather(np.int32(flag)).any())


def _connect(cluster: Cluster) -> None:
    if cluster.kind == "slurm" and "SLURM_PROCID" not in os.environ:
        raise UserError("--cluster slurm needs Slurm's variables. Start the command with srun.")
    # JAX would take over SIGTERM, and listen on every interface even for a local coordinator.
    jax.config.update("jax_enable_preemption_service", False)
    local = (cluster.coordinator or "").startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.hosts,
            cluster.host_id,
            cluster_detection_method=_DETECTION[cluster.kind],
            coordinator_bind_address=cluster.coordinator if local else None,
            heartbeat_timeout_seconds=cluster.timeout,
            shutdown_timeout_seconds=cluster.timeout,
        )
    except (ValueError, KeyError) as error:
        raise UserError(
            f"cannot find the other hosts ({error}). Give --coordinator, --hosts and --host-id."
        ) from error
    if jax.process_count() > 1:
        _reserve_stdout()
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only the leader would find its program there, and on a CPU a program read from the cache
        # deadlocks with a freshly compiled one.
        jax.config.update("jax_enable_compilation_cache", False)
    _any_host(False)  # Connect now, while the hosts are in step: a first exchange waits only 30 s.


def _reserve_stdout() -> None:
    """Gloo and NCCL print their notes there. Send those to stderr, and keep it for results."""
    descriptor = sys.stdout.fileno()
    sys.stdout = os.fdopen(os.dup(descriptor), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), descriptor)
