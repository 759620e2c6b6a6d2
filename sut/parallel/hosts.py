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
from sut.parallel import slurm
from sut.system.exit_status import FAILURE, exit_status
from sut.system.printable import printable
from sut.system.streams import reserve_stdout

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
    except Exception as error:  # A lost host shows as many kinds, from XLA, Orbax and NumPy.
        if not (found := exit_status(error)):
            traceback.print_exc()
        advice = "If another host was lost, the same command on each resumes."
        lost = f"error: host {jax.process_index()} cannot go on. {advice}"
        print(f"sut: {printable(found.message) if found else lost}", file=sys.stderr, flush=True)
        os._exit(found.code if found else FAILURE)  # An orderly exit would wait for the others.


def require_joined() -> None:
    """The hosts of a TPU slice find each other unasked, but checkpoints need a coordinator."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"this is one of {jax.process_count()} hosts, and they have no coordinator. On each, "
            "start `sut train` or `sut eval` with --cluster tpu, or call "
            "jax.distributed.initialize() first. Run other commands on a machine of one host."
        )


@contextmanager
def all_or_none() -> Iterator[None]:
    """A mistake that one host meets in the block stops them all. The block must not communicate."""
    try:
        yield
    except UserError:
        any_host(True)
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
    if not all_agree(settings):
        raise UserError("the hosts were given different settings. Give all one command.")


def all_agree(value: object) -> bool:
    own = np.uint32(zlib.crc32(repr(value).encode()))
    return jax.process_count() == 1 or bool((multihost_utils.process_allgather(own) == own).all())


def any_host(flag: bool) -> bool:
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.int32(flag)).any())


def _agree() -> None:
    if any_host(False):
        raise UserError("another host refused the command. Its own output says why.")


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
            local_device_ids=slurm.own_gpus(os.environ) if cluster.kind == "slurm" else None,
            cluster_detection_method=_DETECTION[cluster.kind],
            coordinator_bind_address=cluster.coordinator if local else None,
            heartbeat_timeout_seconds=cluster.timeout,
            shutdown_timeout_seconds=cluster.timeout,
        )
    except (ValueError, KeyError) as error:
        advice = "Give --coordinator, --hosts and --host-id"
        if cluster.kind == "slurm":
            advice = "Start the command with srun, also within a script for sbatch"
        raise UserError(f"cannot find the other hosts ({error}). {advice}.") from error
    if jax.process_count() > 1:
        reserve_stdout()
        # JAX writes to the cache on the leader alone, so it may find a program that the others
        # must compile. On CPUs the two deadlock. On GPUs the hosts share out the autotuning, and
        # those that compile would wait for the leader's part.
        jax.config.update("jax_enable_compilation_cache", False)
    any_host(False)  # Connect now, while the hosts are in step: a first exchange waits only 30 s.
