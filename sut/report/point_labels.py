"""Naming the points of curves, with no label on a curve or on another label."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.path import Path
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

# In points.
_GAPS, _CLEARANCE = (5, 8), 2.5
_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (0, -1), (-1, -1), (-1, 0), (-1, 1), (1, -1))


class PointLabels(Artist):
    """Places its labels when the figure is drawn, since only then is the size of the axis known.

    Each takes the first clear place that is nearer to its point than to any other. With none, it
    is left out.
    """

    zorder = 0  # So that it is drawn before its labels.

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._ax, self._labels = ax, list[Annotation]()
        self.set_in_layout(False)
        ax.add_artist(self)

    def add(self, text: str, point: Sequence[float], **style: Any) -> None:
        centred: dict[str, Any] = {"ha": "center", "va": "center", "textcoords": "offset points"}
        label = self._ax.annotate(text, (point[0], point[1]), (0, 0), **centred, **style)
        label.set_in_layout(False)
        self._labels.append(label)

    def draw(self, renderer: RendererBase) -> None:
        ax, unit = self._ax, np.asarray(renderer.points_to_pixels(1)).item()
        curves: list[Path] = [x.get_transform().transform_path(x.get_path()) for x in ax.lines]
        taken: list[Bbox] = []
        anchors = ax.transData.transform(np.reshape([x.xy for x in self._labels], (-1, 2)))

        def is_clear(box: Bbox) -> bool:
            inside = ax.bbox.count_contains(box.corners()) == 4
            crossed = any(curve.intersects_bbox(box, filled=False) for curve in curves)
            points = sum(box.count_contains(curve.vertices) for curve in curves)
            return inside and not (crossed or points or box.count_overlaps(taken))

        for label, anchor in zip(self._labels, anchors, strict=True):
            label.set(visible=True, position=(0, 0))
            centred = label.get_window_extent(renderer)
            half = np.asarray(centred.size) / 2 / unit
            offsets = [(half + gap) * way for gap in _GAPS for way in _DIRECTIONS]
            for offset in offsets:
                box = centred.translated(*offset * unit)
                nearest = np.linalg.norm(anchors - anchor - offset * unit, axis=1).min()
                is_own = np.linalg.norm(offset * unit) <= nearest + unit / 2
                if is_own and is_clear(box.padded(_CLEARANCE * unit)):
                    label.set_position(offset)
                    taken.append(box)
                    break
            else:
                label.set_visible(False)


def by_importance(points: Float[np.ndarray, "points 2"]) -> list[int]:
    """The two ends, then each time the point furthest from a line through those already taken."""
    scaled = points / np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    order = list(dict.fromkeys([0, len(points) - 1]))
    while len(order) < len(points):
        distances = {
            place: _distance(scaled[place], scaled[start], scaled[end])
            for start, end in pairwise(sorted(order))
            for place in range(start + 1, end)
        }
        order.append(max(distances, key=distances.__getitem__))
    return order


def _distance(*corners: Float[np.ndarray, " 2"]) -> float:
    """Of the first point from the line through the other two."""
    point, start, end = corners
    (x, y), (dx, dy) = point - start, end - start
    return float(abs(x * dy - y * dx) / (np.hypot(dx, dy) or 1))
