"""Starts and ends the other ranks of `--ranks N` and `LLM(ranks=N)`. The caller's process is rank 0."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ringattn.errors import RingError


class WorkerProcesses:
    def __init__(self, ranks: int, threads: int, timeout_seconds: float) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="ringattn-")
        self.store_path = str(Path(self._folder.name, "store"))
        environment = os.environ | {
            "OMP_NUM_THREADS": str(threads),
            "PYTHONPATH": os.pathsep.join(entry or os.getcwd() for entry in sys.path),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        # In sessions of their own, so that signals reach rank 0 alone. Each ends when its stdin closes,
        # which happens however rank 0 ends.
        self._processes = [
            subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "ringattn.engine.worker",
                    self.store_path,
                    *map(str, (rank, ranks, timeout_seconds)),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
            for rank in range(1, ranks)
        ]

    def wait_until_started(self) -> None:
        for rank, process in enumerate(self._processes, 1):
            if not (process.stdout and process.stdout.readline()):
                raise RingError(f"Rank {rank} ended with status {process.wait()} while it was starting.")

    def killed(self) -> list[int]:
        """Ranks that SIGKILL ended, which is what the kernel sends when memory runs out."""
        time.sleep(0.1)  # a process's sockets close before its status is there
        return [rank for rank, process in enumerate(self._processes, 1) if process.poll() == -9]

    def kill(self) -> None:
        """It waits for nothing, and any thread may call it."""
        for process in self._processes:
            process.kill()
        self._folder.cleanup()

    def close(self) -> None:
        self.kill()
        for process in self._processes:
            with process:  # closes its pipes
                process.wait()
