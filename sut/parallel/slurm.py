"""Which of a node's GPUs a Slurm task takes.

JAX would give each task the one GPU numbered `SLURM_LOCALID`. That idles the others where a node
has one task, and names no GPU at all where Slurm shows each task only its own.

Several tasks on a node must each see all its GPUs. Only then do their numbers mean the same to
all, so that shares cannot overlap, and only then can NCCL reach a neighbour's memory.
"""

import re
from collections.abc import Mapping

from sut.errors import UserError

EVERY_GPU: list[int] = []  # To JAX, an empty list restricts nothing.
_ADVICE = (
    "Start one task on each node, with srun --ntasks-per-node=1 --gpus-per-node=N. For several, "
    "ask for at least one GPU each, add --gpu-bind=none, and leave CUDA_VISIBLE_DEVICES to Slurm."
)


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """As `local_device_ids`: numbers among the visible GPUs, or None to leave it to JAX."""
    tasks, chosen = _tasks_on_this_node(environment), environment.get("JAX_LOCAL_DEVICE_IDS")
    if tasks == 1:
        return None if chosen else EVERY_GPU
    share = _share(environment, tasks)
    if chosen and not set(chosen.replace(" ", "").split(",")) <= set(map(str, share)):
        raise UserError(
            f"JAX_LOCAL_DEVICE_IDS={chosen} goes beyond this task's GPUs, which are {share}, so "
            f"two of the node's {tasks} tasks could take the same one. Unset it."
        )
    return None if chosen else share


def _share(environment: Mapping[str, str], tasks: int) -> list[int]:
    place = int(environment.get("SLURM_LOCALID", 0))
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    if not listed or listed == "NoDevFiles":  # Slurm hands out no GPUs here.
        return [place]
    visible = len(listed.split(","))
    on_node = max(
        _count(environment.get("SLURM_GPUS_ON_NODE", "")),
        _count(environment.get("SLURM_GPUS_PER_TASK", "")) * tasks,
    )
    if visible < on_node:
        raise UserError(
            f"this task sees {visible} of the {on_node} GPUs that its node's {tasks} tasks have, "
            f"as --gpus-per-task and --gpu-bind arrange, and NCCL must reach them all. {_ADVICE}"
        )
    if not (share := visible // tasks):
        raise UserError(f"this node has {tasks} tasks for {visible} GPUs. {_ADVICE}")
    return list(range(place * share, (place + 1) * share))


def _tasks_on_this_node(environment: Mapping[str, str]) -> int:
    """Slurm lists them as in `2(x3),1`: two on each of three nodes, then one."""
    listed = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or "")
    if counts := [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]:
        return counts[int(environment.get("SLURM_NODEID", 0))]
    nodes = environment.get("SLURM_STEP_NUM_NODES") or environment.get("SLURM_NNODES", "1")
    return -(-int(environment.get("SLURM_NTASKS", 1)) // int(nodes))


def _count(request: str) -> int:
    """Of `2`, of `h100:2`, or of `h100:1,a100:1`."""
    counts = (part.rpartition(":")[2] for part in request.split(","))
    return sum(int(count) for count in counts if count.isdecimal())
