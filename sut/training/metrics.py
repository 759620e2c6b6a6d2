"""Turning the tallies of many updates into one line of `metrics.jsonl` and TensorBoard."""

import json
from typing import Any

import numpy as np
from tensorboardX import SummaryWriter

from sut.errors import UserError
from sut.storage.folder import replace_text
from sut.storage.run_folder import RunFolder
from sut.training.update import Tallies

Record = dict[str, Any]
_AVERAGED = (
    "loss",
    "cross_entropy",
    "mim",
    "switch",
    "act",
    "gradient_norm",
    "weight_norm",
    "learning_rate",
)


class Window:
    """Sums since the last logged update. They are plain JSON, so a checkpoint can keep them."""

    def __init__(self, sums: dict[str, Any]) -> None:
        self.sums = sums

    def add(self, tallies: Tallies) -> None:
        self.sums["updates"] = self.sums.get("updates", 0) + 1
        for name, value in tallies.items():
            self.sums[name] = np.add(self.sums.get(name, 0), value, dtype=np.float64).tolist()

    def summary(self) -> Record:
        sums = self.sums
        record: Record = {name: sums[name] / sums["updates"] for name in _AVERAGED}
        depths = np.sum(list(self._under("depths/").values()), axis=0)
        record["accuracy"] = sums["correct"] / sums["targets"]
        record["mean_depth"] = float(depths @ np.arange(1, len(depths) + 1) / depths.sum())
        record["tokens"] = int(depths.sum())
        record["halting_depth"] = _shares(self._under("depths/"))
        record["expert_load"] = _shares(self._under("load/"))
        return record

    def _under(self, prefix: str) -> dict[str, list[float]]:
        names = sorted(name for name in self.sums if name.startswith(prefix))
        return {name.removeprefix(prefix): self.sums[name] for name in names}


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
