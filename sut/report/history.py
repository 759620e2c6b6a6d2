"""The training curves of a run, from its `metrics.jsonl`."""

from pathlib import Path

from sut.errors import UserError
from sut.storage.metrics_file import read_records

MAX_POINTS = 500
_TRAINING = ("loss", "accuracy", "mean_depth", "mim")
_VALIDATION = ("loss", "accuracy", "mean_depth")

Curve = dict[str, list[float]]  # Its "updates" and "values".


def read_history(path: Path) -> dict[str, Curve]:
    """Curves such as `loss` and `valid_loss`. An export has none."""
    points: dict[str, list[tuple[float, float]]] = {}
    try:
        for record in read_records(path):
            values = {name: record.get(name) for name in _TRAINING}
            values |= {f"valid_{name}": record.get("valid", {}).get(name) for name in _VALIDATION}
            for name, value in values.items():
                if value is not None:
                    points.setdefault(name, []).append((record["update"], float(value)))
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(f"{path} is damaged. Repair it or move it away.") from error
    return {name: _thinned(curve) for name, curve in points.items()}


def _thinned(points: list[tuple[float, float]]) -> Curve:
    stride = -(-len(points) // MAX_POINTS)
    kept = points[::-stride][::-1]  # Counted from the end, to keep the last.
    return {"updates": [update for update, _ in kept], "values": [value for _, value in kept]}
