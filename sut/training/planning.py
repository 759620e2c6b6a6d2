"""Compiling the real training step for hardware that is not here."""

import math
from typing import Any

import jax

from sut.config import Config
from sut.errors import UserError
from sut.parallel import Layout
from sut.parallel.stand_ins import MEMORY_BYTES, cpu_devices, tpu_devices
from sut.parallel.traffic import sent_bytes
from sut.tasks import make_task
from sut.training.update import Updater


def plan(
    config: Config, lengths: tuple[int, int], devices: int | None, topology: str | None
) -> dict[str, Any]:
    """For a full batch of pairs of these lengths, on a TPU `topology` or else on CPU `devices`."""
    layout = Layout(config, tpu_devices(topology) if topology else cpu_devices(devices or 1))
    symbols = make_task(config).symbols
    updater = Updater(config, symbols, layout)
    source, target = lengths[0], updater.model.target_length(lengths[symbols.end is not None])
    rows = updater.fitted_rows(max(1, config.train.batch_tokens // max(source, target)))
    found = {
        "hardware": layout.describe(),
        "kernels": layout.kernels_name,
        "mesh": dict(layout.mesh.shape),
        "batch": [rows, source, target],
        "microbatches": updater.microbatches,
    }
    try:
        program = updater.trace(((rows, source), (rows, target))).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0][:300]
        raise UserError(
            f"the update does not fit {layout.describe()} ({cause}). "
            "Set model.remat=true, or lower train.microbatch_tokens."
        ) from error
    state, usage = updater.state_shapes(), program.memory_analysis()
    assert usage is not None
    memory = {name: _bytes_on_a_device(part) for name, part in state._asdict().items()}
    memory["gradients_and_activations"] = usage.temp_size_in_bytes
    # The new state takes the place of the old.
    results = usage.output_size_in_bytes - usage.alias_size_in_bytes
    others = usage.argument_size_in_bytes + results + usage.generated_code_size_in_bytes
    memory["batch_and_code"] = max(0, others - memory["weights"] - memory["optimizer"])
    total, capacity = sum(memory.values()), MEMORY_BYTES.get(layout.device.device_kind)
    tokens = {"encoder": rows * source, "decoder": rows * target}
    if config.model.layout == "decoder":
        tokens["decoder"] += rows * (source - 1)
    sent = sent_bytes(config.model, layout, state.weights, tokens, updater.microbatches)
    return found | {
        "memory_bytes": {**memory, "total": total},
        "sent_bytes": {**sent, "total": sum(sent.values())},
        "sparse_kernel_calls": str(program.as_text()).count('custom_call_target="tpu_custom_call"'),
        "fits": capacity and total <= capacity,
        "verdict": _verdict(total, capacity, on_tpu=bool(topology)),
    }


def _verdict(total: int, capacity: int | None, on_tpu: bool) -> str:
    if not on_tpu:
        return "This is the CPU's program. A GPU has other kernels, so take it as a guide there."
    if capacity is None:
        return "The compiler found room for it."
    return f"It takes {total / capacity:.0%} of a device's {capacity / 2**30:.0f} GiB."


def _bytes_on_a_device(shapes: Any) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
