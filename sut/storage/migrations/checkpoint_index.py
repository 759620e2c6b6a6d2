"""Under a folder like `[2026]`, 4830d77 wrote each host's arrays, but not their joint index."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orbax.checkpoint import type_handlers

from sut.storage.orbax_io import LiteralPath


def add_missing_index(part: Path) -> None:
    """`part` is the folder of a local checkpoint's weights, or of its optimiser's state."""
    if not any((part / name).exists() for name in ("manifest.ocdbt", "d")):
        merge = type_handlers.merge_ocdbt_per_process_files(
            LiteralPath(part), type_handlers.get_ts_context(), use_zarr3=True
        )
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already has an event loop.
            thread.submit(asyncio.run, merge).result()
