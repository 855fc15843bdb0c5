"""What the costliest inputs do to the service's other clients, under a cap on its memory."""

import argparse
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from benchmarks.common import SMOL, cap_data, seconds
from benchmarks.costly_bodies import COSTLY, WINDOW
from benchmarks.serving import Server

CAP = 3 * 2**30


def beside(server, calls):
    """Their statuses and seconds, and others' longest waits: for /health, and for a streamed token."""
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
        with ThreadPoolExecutor(len(calls)) as clients:
            statuses = Counter(clients.map(lambda costly: server.call(costly.path, costly.body)[0], calls))
        took = time.perf_counter() - started
        over.set()
        for thread in others:
            thread.join()
    return dict(statuses), took, max(health), max(b - a for a, b in pairwise(tokens))


def report(server, name, calls):
    process, before = Path(f"/proc/{server.process.pid}"), server.metric("resident_memory_bytes")
    (process / "clear_refs").write_text("5")  # forgets the peak
    statuses, took, health, gap = beside(server, calls)
    peak = int((process / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    print(
        f"{name:24} {statuses} in {took:5.2f} s, {(peak - before) / 2**20:4.0f} MiB more; "
        f"/health {health:.2f} s; another's token {gap:.2f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    flags = ["--model", SMOL, "--ranks", parser.parse_args().ranks, "--kv-cache-memory=300MiB"]
    flags += ["--allow-extrapolation", "--max-model-len", WINDOW]
    with Server(*flags, preexec_fn=cap_data(CAP)) as server:
        for name, make in COSTLY.items():
            report(server, name, [make()])
        report(server, "all, twice, at once", [make() for make in COSTLY.values()] * 2)


if __name__ == "__main__":
    main()
