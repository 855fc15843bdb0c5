"""The program of a rank that ringattn started itself."""

import logging
import os
import shutil
import signal
import sys
import threading
from pathlib import Path


def main(store_path: str, rank: str, size: str, timeout_seconds: str) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        shutil.rmtree(Path(store_path).parent, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals all ranks, and rank 0 may drain
    threading.Thread(target=end_with_parent, daemon=True).start()
    logging.getLogger("ringattn").setLevel(logging.ERROR)

    from ringattn.distributed.groups import local_membership
    from ringattn.engine.executor import Executor
    from ringattn.errors import PeerError, RingError

    print("started", flush=True)
    os.dup2(2, 1)  # nobody reads that pipe again
    try:
        Executor(local_membership(store_path, int(rank), int(size)), float(timeout_seconds)).serve()
    except PeerError:
        os._exit(1)  # rank 0 reports it
    except RingError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
