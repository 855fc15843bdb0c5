"""How a command gets its ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from ringattn.config.engine import EngineOptions

if TYPE_CHECKING:
    from ringattn.engine.executor import Executor


@contextmanager
def on_rank_0(options: EngineOptions) -> Iterator["Executor"]:
    """Rank 0 runs the body, and can check its input before any weights load. The others only serve it."""
    from ringattn.engine.executor import Executor

    with Executor.start(options) as executor:
        if executor.rank == 0:
            yield executor
            return
        executor.serve()
    raise typer.Exit
