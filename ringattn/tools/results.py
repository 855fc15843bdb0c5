"""What `bench` and `eval` leave behind: a table on stdout, JSON, and a plot."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ringattn.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

Row = dict[str, Any]


class Results:
    """The JSON file is replaced after every row, so a run that is killed keeps its finished rows."""

    def __init__(self, name: str, folder: Path | None, **facts: Any) -> None:
        if folder is None:
            stamp = f"results/{name}-{time.strftime('%Y%m%d-%H%M%S')}"
            folder = next(path for n in count() if not (path := Path(stamp + "+" * n)).exists())
        self.path, self._new_folder = folder / f"{name}.json", not folder.exists()
        if self.path.exists():
            raise InputError(f"{self.path} exists. Choose another --output, or remove it.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from None
        self.facts: Row = facts | {"complete": False}
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self.save()

    def save(self) -> None:
        draft = self.path.with_suffix(".tmp")
        try:
            draft.write_text(json.dumps(self.facts | {"rows": self.rows}, indent=1) + "\n")
            draft.replace(self.path)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}.") from None

    @contextmanager
    def shown_by(self, show: Callable[["Results", "Figure"], None]) -> Iterator[None]:
        """However the body ends, `show` prints and draws the rows that it has added."""
        try:
            yield
            self.facts["complete"] = True
        finally:
            if self.rows:
                self.save()
                with drawing(self.path.with_suffix(".png")) as figure:
                    show(self, figure)
                log.info("Wrote %s and %s", self.path, self.path.with_suffix(".png"))
            elif self._new_folder:
                with suppress(OSError):
                    self.path.parent.rmdir()


@contextmanager
def drawing(path: Path) -> Iterator["Figure"]:
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(8, 4.5), dpi=110, layout="constrained")
        yield figure
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot write the plot {path}: {error}") from None


def log_axis(axis: Any, ticks: list[int] | None = None) -> None:
    """Plain numbers on a logarithmic axis."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    low, high = axis.get_view_interval()
    if ticks:
        axis.set_ticks(ticks)
        axis.set_ticks([], minor=True)
    elif high < 1000 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 8 * low else range(1, 10)))
    axis.set_major_formatter(lambda value, _: f"{value:,.0f}" if value >= 10 else f"{value:g}")
    axis.set_minor_formatter(NullFormatter())


def print_table(rows: list[Row], formats: Mapping[str, str] | None = None) -> None:
    """Keys are headings. `formats` has a format for each column that needs one; None shows as a dash."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in rows[0]:
        table.add_column(Text(heading), justify="left" if isinstance(rows[0][heading], str) else "right")
    for row in rows:
        cells = ("-" if v is None else format(v, (formats or {}).get(key, "")) for key, v in row.items())
        table.add_row(*(Text("".join(c if c.isprintable() else " " for c in cell)) for cell in cells))
    Console(width=200).print(table)
