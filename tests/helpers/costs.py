"""Measures of work that do not depend on the clock."""

import sys


class LineCounter:
    """Counts the lines of ringattn that run. With `interrupt_at`, that line raises KeyboardInterrupt."""

    def __init__(self, interrupt_at=None):
        self.lines, self._interrupt_at = 0, interrupt_at

    def __enter__(self):
        self._previous = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_):
        sys.settrace(self._previous)

    def _on_call(self, frame, event, argument):
        return self._on_line if frame.f_globals.get("__name__", "").startswith("ringattn") else None

    def _on_line(self, frame, event, argument):
        if event == "line":
            self.lines += 1
            if self.lines == self._interrupt_at:
                raise KeyboardInterrupt
        return self._on_line
