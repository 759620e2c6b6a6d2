"""Progress on stderr: a live line at a terminal, and a line per logged update elsewhere."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from sut.training.metrics import Record

REDRAW_SECONDS = 0.25


class Display:
    def __init__(self, updates: int, quiet: bool) -> None:
        self.updates = updates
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
        self.console.print(message, soft_wrap=True)

    @property
    def wants_redraw(self) -> bool:
        return self.console.is_terminal and time.monotonic() - self.drawn_at > REDRAW_SECONDS

    def redraw(self, record: Record) -> None:
        self.drawn_at = time.monotonic()
        self.live.update(Text(self._describe(record), style="bold"), refresh=True)

    def log(self, record: Record) -> None:
        self.note(self._describe(record))
        if valid := record.get("valid"):
            self.note("  validation: " + "  ".join(f"{name} {x:.3f}" for name, x in valid.items()))

    def _describe(self, record: Record) -> str:
        update = record["update"]
        left = timedelta(seconds=round((self.updates - update) * record["seconds_per_update"]))
        return (
            f"{update:>{len(str(self.updates))}}/{self.updates}  loss {record['loss']:.3f}  "
            f"accuracy {record['accuracy']:.1%}  depth {record['mean_depth']:.1f}  "
            f"{record['tokens_per_second']:,.0f} tokens/s  "
            f"MFU {record['model_flop_utilisation']:.0%}  {left} left"
        )
