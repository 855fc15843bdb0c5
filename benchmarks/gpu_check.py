"""All that needs a GPU, in under 9 minutes and without a network. --cpu rehearses it at a tiny size."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# Each part of `gpu_parts`, and its share of the time. What one part leaves goes to those after it.
SHARES = {
    "long_prompt": 130,
    "ring_share": 25,
    "kernels": 30,
    "offload": 60,
    "sparse": 80,
    "tests": 110,
    "scaling": 60,
}
TOTAL_SECONDS = 520


def run_part(name, mode, limit, log):
    """In a process of its own, so that a crash or a hang cannot hide the other parts."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "benchmarks.gpu_parts", name, mode],
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=Path(__file__).parent.parent,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            start_new_session=True,
        )
        try:
            return "FAILED" if process.wait(limit) else "ok"
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--logs", type=Path, help="a folder for each part's whole output")
    args = parser.parse_args()
    logs = args.logs or Path(tempfile.mkdtemp(prefix="gpu-check-"))
    logs.mkdir(parents=True, exist_ok=True)
    deadline, failed = time.monotonic() + TOTAL_SECONDS, []
    for index, name in enumerate(args.parts):
        started, log = time.monotonic(), logs / f"{name}.log"
        limit = (deadline - started) * SHARES[name] / sum(SHARES[later] for later in args.parts[index:])
        verdict = run_part(name, "cpu" if args.cpu else "cuda", limit, log)
        print(f"{name}: {verdict} in {time.monotonic() - started:.0f} s")
        lines = log.read_text().splitlines()
        shown = [line[2:] for line in lines if line.startswith("> ")] + (
            lines[-8:] if verdict != "ok" else []
        )
        print("".join(f"    {line[:160]}\n" for line in shown), end="", flush=True)
        if verdict != "ok":
            failed.append(name)
    print(f"Failed: {', '.join(failed) or 'nothing'}. Whole logs: {logs}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
