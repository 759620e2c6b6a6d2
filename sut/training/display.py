"""Progress on stderr: a live line at a terminal, and a line per logged update elsewhere."""

import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from sut.storage.metrics_file import Record
from sut.system.printable import printable, si_count

REDRAW_SECONDS = 0.25


class Display:
    def __init__(self, updates: int, quiet: bool) -> None:
        self.updates = updates
        self.shows_accuracy = True  # Of whole answers, which means nothing to some tasks.
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=quiet)
        self.live = Live(
            console=self.console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self.drawn_at = 0.0

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def note(self, message: str) -> None:
        self.console.print(printable(message), soft_wrap=True)

    @property
    def wants_redraw(self) -> bool:
        return self.console.is_terminal and time.monotonic() - self.drawn_at > REDRAW_SECONDS

    def redraw(self, record: Record) -> None:
        self.drawn_at = time.monotonic()
        line = describe(record, self.updates, self.console.width)
        self.live.update(Text(line, style="bold", no_wrap=True), refresh=True)

    def log(self, record: Record) -> None:
        self.note(describe(record, self.updates, self.console.width))
        if valid := record.get("valid"):
            shown = [name for name in valid if name != "accuracy" or self.shows_accuracy]
            self.note("  validation: " + "  ".join(f"{name} {valid[name]:.3f}" for name in shown))


def describe(record: Record, updates: int, width: int) -> str:
    """In at most `width` columns. A narrow terminal loses the parts that matter least."""
    update = record["update"]
    parts = {
        "update": f"{update:>{len(str(updates))}}/{updates}",
        "loss": f"loss {record['loss']:.3f}",
        "accuracy": f"acc {record['accuracy']:.1%}",
        "depth": f"depth {record['mean_depth']:.1f}",
        "speed": f"{si_count(record['tokens_per_second'])} tokens/s",
        "utilisation": f"MFU {record['model_flop_utilisation']:.0%}",
        "left": f"{_duration((updates - update) * record['seconds_per_update'])} left",
    }
    if len(line := "  ".join(parts.values())) <= width:
        return line
    for name in ("depth", "utilisation", "accuracy", "speed", "left"):
        if len(" ".join(parts.values())) > width:
            del parts[name]
    return " ".join(parts.values())[:width]


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"
