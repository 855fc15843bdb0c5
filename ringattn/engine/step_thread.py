"""Keeps steps on at most two threads, however many call the engine.

Each thread that runs the model gets its own OpenMP workers, which take the cores from the others', and
plans its cuDNN calls anew.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress


class StepThread:
    """The thread that made it runs its own steps. The others wait together for those of one helper."""

    def __init__(self) -> None:
        self._home = threading.current_thread()
        self._helper = ThreadPoolExecutor(1, "ringattn-steps")
        self._lock = threading.RLock()  # so that the call after an interrupt cannot wait for itself
        self._pending: Future[None] | None = None

    def run(self, step: Callable[[], None]) -> None:
        """Returns once `step` has run, or one that another thread had asked for. Either's error is raised."""
        with self._lock:
            if self._pending and self._pending.done():
                self._pending = None
            if not self._pending and threading.current_thread() is not self._home:
                with suppress(RuntimeError):  # once the main thread has ended, no helper takes work
                    self._pending = self._helper.submit(step)
            pending = self._pending
        if pending:
            pending.result()
        else:
            step()
