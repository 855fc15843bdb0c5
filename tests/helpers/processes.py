"""Runs the command line as users do."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}


def launcher(ranks):
    return ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []


def command(*args, torchrun=0):
    return [sys.executable, *launcher(torchrun), "-m", "ringattn", *map(str, args)]


def serving(model, *flags, torchrun=0, env=ENVIRONMENT, **options):
    from benchmarks.serving import Server

    small = ["--dtype=float32", "--device=cpu", "--block-size=4", "--chunk-size=8", "--query-threshold=16"]
    return Server("--model", model, *small, *flags, launcher=launcher(torchrun), env=env, **options)


def run(*args, torchrun=0, **options):
    options = {"capture_output": True, "text": True, "env": ENVIRONMENT, "timeout": 240} | options
    return subprocess.run(command(*args, torchrun=torchrun), **options)


def start(*args, torchrun=0, **options):
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "env": ENVIRONMENT,
        # Tests that run as a shell's background job ignore SIGINT, and a child would inherit that.
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    } | options
    return subprocess.Popen(command(*args, torchrun=torchrun), **options)


def children(process):
    return [
        int(pid)
        for path in Path(f"/proc/{process.pid}/task").glob("*/children")
        for pid in path.read_text().split()
    ]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def listening_addresses(pid):
    """Local addresses of the process's listening TCP sockets, in the kernel's hex."""
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists()}
    tables = [path for name in ("tcp", "tcp6") if (path := Path(f"/proc/{pid}/net/{name}")).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
