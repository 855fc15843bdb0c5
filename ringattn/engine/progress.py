"""Progress on stderr: a bar on a terminal, and an occasional log line elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

log = logging.getLogger(__name__)

_QUIET_SECONDS = 5


@contextmanager
def progress_bar(title: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes how much is done, and of how much."""
    console = Console(stderr=True)
    if shown and (console.is_terminal or console.is_jupyter):
        columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(
            *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
        ) as bar:
            task = bar.add_task(title, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    logged_at = time.monotonic()

    def log_progress(done: int, total: int) -> None:
        nonlocal logged_at
        if shown and done < total and time.monotonic() - logged_at > _QUIET_SECONDS:
            logged_at = time.monotonic()
            log.info("%s: %s of %s", title, f"{done:,}", f"{total:,}")

    yield log_progress
