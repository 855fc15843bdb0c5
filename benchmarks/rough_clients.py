"""What the costliest inputs do to the service's other clients, under a cap on its memory."""

import argparse
import resource
import threading
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.common import SMOL, seconds
from benchmarks.costly_bodies import COSTLY, WINDOW
from benchmarks.serving import Server

CAP = 3 * 2**30


def beside(server, costly):
    """Its status and seconds, and others' longest waits: for /health, and for a streamed token."""
    over, health, tokens = threading.Event(), [], []

    def ask_health():
        while not over.wait(0.02):
            health.append(seconds(server.call, "/health"))

    def read(stream):
        for _ in stream:
            tokens.append(time.perf_counter())
            if over.is_set() and len(tokens) > 2:
                return

    with server.complete("Once upon a time", max_tokens=4000, stream=True) as stream:
        next(stream)
        others = [threading.Thread(target=ask_health), threading.Thread(target=read, args=[stream])]
        for thread in others:
            thread.start()
        time.sleep(0.1)
        started = time.perf_counter()
        status, _ = server.call(costly.path, costly.body)
        took = time.perf_counter() - started
        over.set()
        for thread in others:
            thread.join()
    return status, took, max(health), max(b - a for a, b in pairwise(tokens))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    flags = ["--model", SMOL, "--ranks", parser.parse_args().ranks, "--kv-cache-memory=300MiB"]
    flags += ["--allow-extrapolation", "--max-model-len", WINDOW]
    with Server(*flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))) as server:
        process = Path(f"/proc/{server.process.pid}")
        for name, make in COSTLY.items():
            costly, before = make(), server.metric("resident_memory_bytes")
            (process / "clear_refs").write_text("5")  # forgets the peak
            status, took, health, gap = beside(server, costly)
            peak = int((process / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024
            print(
                f"{name:24} {status} in {took:5.2f} s, {(peak - before) / 2**20:4.0f} MiB more; "
                f"/health {health:.2f} s; another's token {gap:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
