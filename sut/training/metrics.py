"""What an update counts for the log, and turning the counts of many into one record."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from sut.model import StackOutput, Transformer
from sut.model.cost import by_sequence, components
from sut.model.transformer import Ids
from sut.storage.metrics_file import Record

# Each is a sum, so that devices and updates pool by adding.
Metrics = dict[str, Array]

_COUNTS = ("updates", "targets", "correct", "macs", "depths", "load")  # The rest are averaged.
# The names that neither an extra loss nor a callback may log under.
OWN_NAMES = (
    *_COUNTS,
    *("update", "epoch", "loss", "cross_entropy", "gradient_norm", "weight_norm", "learning_rate"),
    *("accuracy", "mean_depth", "tokens", "halting_depth", "expert_load", "valid", "signal"),
    *("seconds_per_update", "tokens_per_second", "model_flops_per_second"),
    "model_flop_utilisation",
)
_add = jax.jit(optax.tree.add)


def count(model: Transformer, stacks: dict[str, StackOutput], source: Ids) -> Metrics:
    depths = {name: stack.depth.astype(float) for name, stack in stacks.items()}
    depths = by_sequence(model.config, model.symbols, depths, source)
    metrics: Metrics = {
        "macs": sum(components(model.config, model.symbols, depths).values(), jnp.zeros(())),
    }
    steps = jnp.arange(1, model.config.steps + 1)[None, None]
    for name, stack in stacks.items():
        metrics[f"depths/{name}"] = (stack.depth[..., None] == steps).sum((0, 1), dtype=float)
        for router, usage in stack.usage.items():
            metrics[f"load/{name}/{router}"] = usage.load.sum(0)
    return metrics


class Window:
    """Sums since the last logged update. They stay on the device until they are asked for."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.updates: int = stored.get("updates", 0)
        self._sums: dict[str, Any] = {n: np.float32(x) for n, x in stored.items() if n != "updates"}

    def add(self, metrics: Metrics) -> None:
        sums = {name: x for name, x in metrics.items() if name != "signal"}
        if self._sums.keys() != sums.keys():
            self._sums = {n: self._sums.get(n, np.zeros(x.shape, x.dtype)) for n, x in sums.items()}
        self._sums = _add(self._sums, sums)
        self.updates += 1

    def clear(self) -> None:
        self._sums, self.updates = {}, 0

    def stored(self) -> dict[str, Any]:
        """As plain JSON, for a checkpoint."""
        sums = jax.device_get(self._sums)
        return {"updates": self.updates} | {name: x.tolist() for name, x in sums.items()}

    def summary(self) -> Record:
        sums = self.stored()
        averaged = ["loss", *(name for name in sums if name.partition("/")[0] not in _COUNTS)]
        record: Record = {name: sums[name] / self.updates for name in averaged}
        depths = np.sum(list(_under(sums, "depths/").values()), axis=0)
        record["accuracy"] = sums["correct"] / sums["targets"]
        record["mean_depth"] = float(depths @ np.arange(1, len(depths) + 1) / depths.sum())
        record["tokens"], record["macs"] = int(depths.sum()), int(sums["macs"])
        record["halting_depth"] = _shares(_under(sums, "depths/"))
        record["expert_load"] = _shares(_under(sums, "load/"))
        return record


def _under(sums: dict[str, Any], prefix: str) -> dict[str, list[float]]:
    return {
        name.removeprefix(prefix): sums[name] for name in sorted(sums) if name.startswith(prefix)
    }


def _shares(counts: dict[str, list[float]]) -> dict[str, list[float]]:
    return {
        name: (np.array(count) / sum(count)).round(6).tolist() for name, count in counts.items()
    }
