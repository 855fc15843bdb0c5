"""Ends the service in time after a signal, whatever the ranks do.

Python runs signal handlers on the main thread, where the engine may be waiting for a rank that never
answers. So a thread of its own learns of signals through a pipe, and at the deadline ends the process.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Callable

from ringattn.server.async_engine import AsyncEngine

_LAST_SECONDS = 0.5  # of the drain time, in which open requests get their errors
_CLOSING_SECONDS = 3  # for an orderly end, once nothing is open


def end_on_signals(
    engine: AsyncEngine, drain_seconds: float, stop_listening: Callable[[], None], serves: Callable[[], bool]
) -> None:
    """SIGTERM lets open requests go on for the drain time. Ctrl-C does not."""
    signals, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGTERM, lambda *_: None)

    def watch() -> None:
        while (received := os.read(signals, 1)[0]) not in (signal.SIGTERM, signal.SIGINT):
            pass
        stop_listening()
        deadline = time.monotonic() + drain_seconds
        while received != signal.SIGINT and time.monotonic() < deadline - _LAST_SECONDS:
            if not serves() and not engine.busy:
                break
            if select.select([signals], [], [], 0.02)[0]:
                received = os.read(signals, 1)[0]
        engine.stop()
        time.sleep(min(max(deadline - time.monotonic(), _LAST_SECONDS), _CLOSING_SECONDS))
        if workers := engine.core.executor.workers:
            workers.kill()
        os._exit(130 if received == signal.SIGINT else 0)

    threading.Thread(target=watch, daemon=True).start()
