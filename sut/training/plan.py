"""Compiling the real training step for hardware that is not here."""

import math
import re
from typing import Any

import jax
import numpy as np

from sut.config import Config
from sut.errors import UserError
from sut.model.cost import count_macs, without_halting
from sut.parallel import Partitioner
from sut.parallel.gpus import Gpu, find_gpu, gpu_devices
from sut.parallel.launches import count_launches
from sut.parallel.topologies import MEMORY_BYTES, cpu_devices, tpu_devices
from sut.parallel.traffic import sent_bytes
from sut.training.fine_tuning import starting_task
from sut.training.speed import FLOPS_PER_MAC, published_peak
from sut.training.step import TrainStep

LAUNCH_SECONDS, DECISION_SECONDS = 3e-6, 30e-6  # Rough costs, for the estimate.
_KERNEL_CALL = re.compile('custom_call_target="[^"]*(?:tpu_custom_call|triton)')


def plan(
    config: Config, lengths: tuple[int, int], devices: int | None, topology: str | None
) -> dict[str, Any]:
    """For a full batch of pairs of these lengths, on a `topology` or else on CPU `devices`."""
    gpus = find_gpu(topology) if topology else None
    if gpus:
        partitioner = Partitioner(config, gpu_devices(*gpus))
    else:
        partitioner = Partitioner(
            config, tpu_devices(topology) if topology else cpu_devices(devices or 1)
        )
    task = starting_task(config)
    symbols, step = task.symbols, TrainStep(config, task.symbols, partitioner, task.losses())
    source, target = lengths[0], step.model.target_length(lengths[symbols.end is not None])
    rows = step.fitted_rows(max(1, config.train.batch_tokens // max(source, target)))
    found = {
        "hardware": partitioner.describe(),
        "kernels": partitioner.kernels_name,
        "mesh": dict(partitioner.mesh.shape),
        "batch": [rows, source, target],
        "microbatches": step.microbatches,
    }
    try:
        program = step.trace(((rows, source), (rows, target))).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "Shared memory" in str(error):
            raise
        cause = str(error).partition("\n")[0][:300]
        raise UserError(
            f"the update does not fit {partitioner.describe()} ({cause}). "
            "Set model.remat=true, or lower train.microbatch_tokens."
        ) from error
    state, usage = step.state_shapes(), program.memory_analysis()
    assert usage is not None
    memory = {name: _bytes_on_a_device(part) for name, part in state._asdict().items() if part}
    memory["gradients_and_activations"] = usage.temp_size_in_bytes
    # The new state takes the place of the old.
    results = usage.output_size_in_bytes - usage.alias_size_in_bytes
    others = usage.argument_size_in_bytes + results + usage.generated_code_size_in_bytes
    memory["batch_and_code"] = max(0, others - _bytes_on_a_device(state))
    total, hlo = sum(memory.values()), str(program.as_text())
    capacity = gpus[0].memory_bytes if gpus else MEMORY_BYTES.get(partitioner.device.device_kind)
    tokens = {"encoder": rows * source, "decoder": rows * target}
    if config.model.layout == "decoder":
        tokens["decoder"] += rows * (source - 1)
    passes_twice = bool(
        config.loss.balance == "mim" or config.loss.switch_weight or config.loss.act_target
    )
    sent = sent_bytes(
        config.model, partitioner, state.weights, tokens, step.microbatches, passes_twice
    )
    if gpus:
        lengths_in = {"encoder": source, "decoder": tokens["decoder"] // rows}
        depths = {name: np.ones((1, lengths_in[name]), int) for name in config.model.stacks}
        macs = count_macs(config.model, symbols, without_halting(config.model, depths))
        found |= _gpu_counts(config, gpus[0], hlo, macs * rows // partitioner.mesh.size)
    return found | {
        "memory_bytes": {**memory, "total": total},
        "sent_bytes": {**sent, "total": sum(sent.values())},
        "sparse_kernel_calls": len(_KERNEL_CALL.findall(hlo)),
        "fits": capacity and total <= capacity,
        "verdict": _verdict(total, capacity, on_cpu=not topology),
    }


def _gpu_counts(config: Config, gpu: Gpu, hlo: str, macs: int) -> dict[str, Any]:
    """For one device, with no token halted. The estimate leaves out what devices send."""
    counts = count_launches(hlo, config.model.steps)
    moved = counts.bytes_written + counts.bytes_read
    peak = (published_peak(gpu.kind) or 0) / (1 if config.model.dtype == "bfloat16" else 2)
    seconds = FLOPS_PER_MAC * macs / peak + moved / gpu.bytes_per_second
    seconds += counts.kernel_launches * LAUNCH_SECONDS + counts.host_decisions * DECISION_SECONDS
    return {
        "kernel_launches": counts.kernel_launches,
        "host_decisions": counts.host_decisions,
        "moved_bytes": {"written": counts.bytes_written, "read": counts.bytes_read, "total": moved},
        "flops": FLOPS_PER_MAC * macs,
        "estimated_seconds": seconds,
    }


def _verdict(total: int, capacity: int | None, on_cpu: bool) -> str:
    if on_cpu:
        return "This is the CPU's program. For a GPU's, give --topology h100 or the like."
    if capacity is None:
        return "The compiler found room for it."
    return f"It takes {total / capacity:.0%} of a device's {capacity / 2**30:.0f} GiB."


def _bytes_on_a_device(shapes: Any) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
