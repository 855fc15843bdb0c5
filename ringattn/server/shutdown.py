"""Ends the service in time after a signal or a failure, whatever the ranks and other threads do.

Python runs signal handlers on the main thread, where the engine may be waiting for a rank that never
answers. So a thread of its own learns of signals through a pipe, and at the deadline ends the process.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ringattn.server.async_engine import AsyncEngine

_LAST_SECONDS = 0.5  # of the drain time, in which open requests get their errors
_CLOSING_SECONDS = 3  # for an orderly end, once nothing is open
_FAILING_SECONDS = 10  # for closing a broken ring, and saying why


def end_in_time(
    engine: AsyncEngine, drain_seconds: float, stop_listening: Callable[[], None], serves: Callable[[], bool]
) -> None:
    """SIGTERM lets open requests go on for the drain time. Ctrl-C does not."""
    signals, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGTERM, lambda *_: None)

    def next_signal(seconds: float) -> int | None:
        number = os.read(signals, 1)[0] if select.select([signals], [], [], seconds)[0] else None
        return number if number in (signal.SIGTERM, signal.SIGINT) else None

    def exit_after(seconds: float, status: int) -> NoReturn:
        time.sleep(seconds)  # the process usually ends by itself meanwhile
        if workers := engine.core.executor.workers:
            workers.kill()
        os._exit(status)

    def watch() -> None:
        while not (received := next_signal(0.5)):
            if engine.failure:
                exit_after(_FAILING_SECONDS, 1)
        stop_listening()
        deadline = time.monotonic() + drain_seconds
        while received != signal.SIGINT and time.monotonic() < deadline - _LAST_SECONDS:
            if not serves() and not engine.busy:
                break
            received = next_signal(0.02) or received
        engine.stop()
        left = min(max(deadline - time.monotonic(), _LAST_SECONDS), _CLOSING_SECONDS)
        exit_after(left, 130 if received == signal.SIGINT else 0)

    threading.Thread(target=watch, daemon=True).start()
