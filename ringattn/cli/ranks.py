"""How a command gets its ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from ringattn.config.options import EngineOptions

if TYPE_CHECKING:
    from ringattn.engine.executor import Team


@contextmanager
def lead(options: EngineOptions) -> Iterator["Team"]:
    """Rank 0 runs the body, and can check its input before any weights load. The others only follow."""
    from ringattn.engine.executor import Team

    with Team.start(options) as team:
        if team.rank == 0:
            yield team
            return
        team.follow()
    raise typer.Exit
