"""Times each kind of work on one loaded executor."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch

from ringattn.config.sampling import SamplingOptions
from ringattn.config.tools import BenchOptions
from ringattn.engine.blocking import BlockingEngine
from ringattn.engine.commands import Probe
from ringattn.engine.model_runner import RankReport
from ringattn.engine.request import Request
from ringattn.errors import InputError
from ringattn.tokenizer.token_ids import TokenIds
from ringattn.tools.results import Row

_COUNTERS = ("kv_bytes_sent", "partial_bytes_sent", "busy_seconds", "wait_seconds")


class Work(NamedTuple):
    prepare: Callable[[], Callable[[], float]]  # does what is not timed, and returns what is
    tokens: int
    flops: float


class Measurer:
    def __init__(self, engine: BlockingEngine, options: BenchOptions, document: list[int]) -> None:
        self._engine, self._options, self._document = engine, options, document
        self._sizing = engine.core.sizing
        self._random = Random(0)
        self._blocks_kept: float | None = None

    def row(self, measure: str, traces: Path | None) -> Row:
        work = {
            "attention": self._attention,
            "prefill": self._prefill,
            "follow-up": self._follow_up,
            "decode": self._decode,
        }[measure]()
        for _ in range(self._options.warmup):
            work.prepare()()
        self._engine.core.executor.run(Probe("begin", []))
        times, runs = [], []
        for _ in range(self._options.repeats):
            timed = work.prepare()
            before = self._engine.core.reports()
            times.append(timed())
            after = self._engine.core.reports()
            runs.append(_spent(before, after))
        ranks, length, seconds = (
            self._engine.core.executor.size,
            len(self._document),
            statistics.median(times),
        )
        if traces:  # a run of its own, since tracing slows it
            timed = work.prepare()
            with torch.profiler.profile() as profile:
                timed()
            profile.export_chrome_trace(str(traces / f"trace-{measure}-{length}-on-{ranks}.json.gz"))
        return {
            "measure": measure,
            "length": length,
            "ranks": ranks,
            "seconds": seconds,
            "all_seconds": times,
            "blocks_kept": self._blocks_kept if measure == "prefill" else None,
            "spread": (max(times) - min(times)) / seconds,
            "tokens_per_s": work.tokens / seconds,
            "tflops_per_rank": work.flops / seconds / ranks / 1e12,
            "peak_memory_bytes": max(report.peak_memory_bytes for report in after),
        } | {key: statistics.median(run[key] for run in runs) for key in runs[0]}

    def _attention(self) -> Work:
        length, arch = len(self._document), self._sizing.arch
        flops = 2 * arch.heads * arch.head_dim * length * (length + 1)
        return Work(
            lambda: lambda: max(self._engine.core.executor.run(Probe("attention", [length]))), length, flops
        )

    def _prefill(self) -> Work:
        def prepare() -> Callable[[], float]:
            self._engine.reset_prefix_cache()
            return lambda: self._first_token(self._document, most_cached=0)

        return Work(prepare, len(self._document), self._sizing.flops(range(len(self._document))))

    def _follow_up(self) -> Work:
        length, count = len(self._document), self._options.new_tokens
        self._engine.generate(self._document, max_tokens=1)

        def prepare() -> Callable[[], float]:
            question = self._random.choices(range(self._sizing.arch.vocab_size), k=count)
            return lambda: self._first_token(self._document + question, most_cached=length + count)

        return Work(prepare, count, self._sizing.flops(range(length, length + count)))

    def _decode(self) -> Work:
        length, count = len(self._document), self._options.new_tokens

        def prepare() -> Callable[[], float]:
            sampling = SamplingOptions(max_tokens=count + 1, ignore_eos=True)
            deltas = self._engine.stream([Request(TokenIds.of(self._document), sampling)])
            next(delta for delta in deltas if delta.token_ids)

            def decode() -> float:
                started = time.perf_counter()
                for _ in deltas:
                    pass
                return time.perf_counter() - started

            return decode

        return Work(
            prepare, count, sum(self._sizing.flops(range(n, n + 1)) for n in range(length, length + count))
        )

    def _first_token(self, prompt: list[int], most_cached: int) -> float:
        out = self._engine.generate(prompt, max_tokens=1)
        assert out.cached_tokens <= most_cached, "reuse leaked into a cold figure"
        if most_cached and not out.cached_tokens:
            raise InputError(
                "A follow-up needs prefix caching, and RoPE that does not change with the length."
            )
        self._blocks_kept = out.blocks_kept
        return out.ttft_s


def _spent(before: list[RankReport], after: list[RankReport]) -> Row:
    """What the busiest rank sent and waited, and how its own work compares with the mean."""
    pairs = [(asdict(old), asdict(new)) for old, new in zip(before, after, strict=True)]
    spent = {key: [new[key] - old[key] for old, new in pairs] for key in _COUNTERS}
    work = [busy - wait for busy, wait in zip(spent.pop("busy_seconds"), spent["wait_seconds"], strict=True)]
    return {key: max(values) for key, values in spent.items()} | {
        "slowest_over_mean": max(work) / statistics.mean(work)
    }
