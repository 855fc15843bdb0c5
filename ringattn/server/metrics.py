"""What /metrics shows."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ringattn.engine.core import EngineCore
from ringattn.engine.outputs import Delta

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]


class Metrics:
    def __init__(self, core: EngineCore, waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"ringattn_{name}", meaning, labels, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ringattn_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"ringattn_{name}", meaning, buckets=_SECONDS, registry=registry)

        gauge("requests_waiting", "Requests in the queue.").set_function(waiting)
        gauge("requests_running", "Requests that hold KV.").set_function(lambda: core.running)
        gauge("documents", "Pinned documents.").set_function(lambda: core.kv.documents)
        pages, size = core.kv.allocator, core.sizing.page_bytes
        gauge("kv_budget_bytes", "KV that a rank may hold.").set(pages.pages_per_rank * size)
        held = gauge("kv_held_bytes", "KV that a rank holds, evictable or not.", "rank")
        used = gauge("kv_used_bytes", "A rank's KV of running requests and documents.", "rank")

        def watch(rank: int) -> None:
            held.labels(rank).set_function(lambda: (pages.pages_per_rank - pages.free[rank]) * size)
            used.labels(rank).set_function(lambda: pages.used[rank] * size)

        for rank in range(pages.ranks):
            watch(rank)
        self._requests = counter("requests", "Finished requests.", "reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens, reused or prefilled.")
        self._cached = counter("cached_tokens", "Prompt tokens whose KV was reused.")
        self._generated = counter("generated_tokens", "Tokens of answers.")
        self._blocks_kept = counter("sparse_blocks_kept", "Pairs of blocks that sparse prefill read.")
        self._blocks_visible = counter("sparse_blocks", "Pairs of blocks that it chose from.")
        self._first_token = histogram("first_token_seconds", "From entering the queue to the first token.")
        self._per_token = histogram("per_token_seconds", "Each answer's mean time between tokens.")

    def count(self, last: Delta) -> None:
        stats = last.stats
        self._requests.labels(last.finish_reason).inc()
        self._prompt.inc(stats.prefilled_tokens)
        self._cached.inc(stats.cached_tokens)
        self._generated.inc(stats.generated_tokens)
        self._blocks_kept.inc(stats.blocks_kept)
        self._blocks_visible.inc(stats.blocks_visible)
        if stats.first_token_at and stats.finished_at:
            self._first_token.observe(stats.first_token_at - last.request.arrived_at)
            if (gaps := stats.generated_tokens - 1) > 0:
                self._per_token.observe((stats.finished_at - stats.first_token_at) / gaps)
