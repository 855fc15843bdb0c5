"""How a command gets its ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from ringattn.settings import EngineOptions

if TYPE_CHECKING:
    from ringattn.team import Team


@contextmanager
def lead(options: EngineOptions) -> Iterator["Team"]:
    """Rank 0 runs the body, and can check its input before any weights load. The others only follow."""
    from ringattn.team import Team

    with Team.start(options) as team:
        if team.rank == 0:
            yield team
            return
        team.follow()
    raise typer.Exit
