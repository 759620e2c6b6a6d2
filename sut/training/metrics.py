"""Turning the tallies of many updates into one line of `metrics.jsonl` and TensorBoard."""

import json
from typing import Any

import jax
import numpy as np
import optax
from tensorboardX import SummaryWriter

from sut.errors import UserError
from sut.storage.folder import replace_text
from sut.storage.run_folder import RunFolder
from sut.training.tallies import Tallies

Record = dict[str, Any]
_AVERAGED = (
    "loss",
    "cross_entropy",
    "mim",
    "switch",
    "act",
    "hint",
    "gradient_norm",
    "weight_norm",
    "learning_rate",
)
_add = jax.jit(optax.tree.add)


class Window:
    """Sums since the last logged update. They stay on the device until they are asked for."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.updates: int = stored.get("updates", 0)
        self._sums = {name: np.float32(x) for name, x in stored.items() if name != "updates"}

    def add(self, tallies: Tallies) -> None:
        sums = {name: x for name, x in tallies.items() if name != "signal"}
        known = {name: self._sums.get(name, np.zeros(x.shape, x.dtype)) for name, x in sums.items()}
        self._sums = _add(known, sums)
        self.updates += 1

    def clear(self) -> None:
        self._sums, self.updates = {}, 0

    def stored(self) -> dict[str, Any]:
        """As plain JSON, for a checkpoint."""
        sums = jax.device_get(self._sums)
        return {"updates": self.updates} | {name: x.tolist() for name, x in sums.items()}

    def summary(self) -> Record:
        sums = self.stored()
        record: Record = {name: sums[name] / self.updates for name in _AVERAGED if name in sums}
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


class MetricsLog:
    def __init__(self, run: RunFolder, resumed_at: int) -> None:
        """Forgets what was logged after `resumed_at`, because those updates will be run again."""
        self.path = run.metrics
        text = self.path.read_text(encoding="utf-8") if self.path.exists() else ""
        whole_lines = filter(str.strip, text.split("\n")[:-1])
        try:
            kept = [line for line in whole_lines if json.loads(line)["update"] <= resumed_at]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{self.path} is damaged. Repair it or move it away.") from error
        replace_text(self.path, "".join(f"{line}\n" for line in kept))
        self.board = SummaryWriter(str(run.tensorboard), purge_step=resumed_at + 1, flush_secs=10)

    def write(self, record: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        for name, value in record.items():
            if name != "update":
                self._draw(name, value, record["update"])

    def close(self) -> None:
        self.board.close()

    def _draw(self, name: str, value: Any, update: int) -> None:
        if isinstance(value, list):
            value = dict(enumerate(value, start=1 if name.startswith("halting_depth") else 0))
        if isinstance(value, dict):
            for part, inner in value.items():
                self._draw(f"{name}/{part}", inner, update)
        else:
            self.board.add_scalar(name, value, update)
