"""Masks as text and as a picture. A row is a token, and its marks are those that it attends to."""

import io
from pathlib import Path

import numpy as np

from sut.defaults import FIGURE_FORMATS
from sut.errors import UserError
from sut.model.attention.connectivity import Masks
from sut.system.files import write_output

MAX_TOKENS_AS_TEXT = 48
_MAX_COLUMNS = 4


def masks_as_text(masks: Masks) -> str:
    if masks.shape[1] > MAX_TOKENS_AS_TEXT:
        return "The masks are too large for a terminal: --plot FILE draws them.\n"
    return "\n".join(
        f"mask {number}\n" + "".join(" ".join(row) + "\n" for row in np.where(mask, "#", "."))
        for number, mask in enumerate(masks)
    )


def plot_masks(masks: Masks, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import.
    from matplotlib.ticker import MaxNLocator

    if path.suffix.lower()[1:] not in FIGURE_FORMATS:
        raise UserError(f"cannot draw {path}. End its name with .png, .pdf or .svg.")
    rows, columns = -(-len(masks) // _MAX_COLUMNS), min(len(masks), _MAX_COLUMNS)
    figure = Figure(figsize=(3.2 * columns, 3.3 * rows), layout="constrained")
    for number, mask in enumerate(masks):
        ax = figure.add_subplot(rows, columns, number + 1)
        ax.imshow(mask, cmap="Blues", vmin=0, vmax=1.2)
        ax.set(title=f"mask {number}: {mask.sum():,} connections", xlabel="key", ylabel="query")
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    figure.savefig(drawn := io.BytesIO(), format=path.suffix.lower()[1:], dpi=150)
    write_output(path, drawn.getvalue())
