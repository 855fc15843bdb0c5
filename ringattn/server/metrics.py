"""What /metrics shows."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ringattn.engine.request import Request
from ringattn.llm import LLM

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]


class Metrics:
    def __init__(self, llm: LLM, waiting: Callable[[], int]) -> None:
        self._scheduler, self._token_bytes = llm.scheduler, llm.executor.runner.sizing.kv_token_bytes
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"ringattn_{name}", meaning, labels, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ringattn_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"ringattn_{name}", meaning, buckets=_SECONDS, registry=registry)

        gauge("requests_waiting", "Requests in the queue.").set_function(waiting)
        gauge("requests_running", "Requests that hold KV.").set_function(lambda: len(llm.scheduler.running))
        gauge("documents", "Pinned documents.").set_function(lambda: len(llm.scheduler.pinned))
        gauge("kv_budget_bytes", "KV that a rank may hold.").set(
            llm.scheduler.tree.capacity * self._token_bytes
        )
        self._held = gauge("kv_held_bytes", "KV that a rank holds, evictable or not.", "rank")
        self._used = gauge("kv_used_bytes", "A rank's KV of running requests and documents.", "rank")
        self._requests = counter("requests", "Finished requests.", "reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens, reused or prefilled.")
        self._cached = counter("cached_tokens", "Prompt tokens whose KV was reused.")
        self._generated = counter("generated_tokens", "Tokens of answers.")
        self._blocks = [
            counter("sparse_blocks_kept", "Pairs of blocks that sparse prefill read."),
            counter("sparse_blocks", "Pairs of blocks that it chose from."),
        ]
        self._first_token = histogram("first_token_seconds", "From entering the queue to the first token.")
        self._per_token = histogram("per_token_seconds", "Each answer's mean time between tokens.")
        self.measure_cache()

    def measure_cache(self) -> None:
        """On the scheduler's thread."""
        for gauge, paths in ((self._held, None), (self._used, self._scheduler.in_use)):
            for rank, tokens in enumerate(self._scheduler.tree.tokens_by_rank(paths)):
                gauge.labels(rank).set(tokens * self._token_bytes)

    def count(self, request: Request) -> None:
        self._requests.labels(request.finish_reason).inc()
        self._prompt.inc(request.prefilled)
        self._cached.inc(request.cached_tokens)
        self._generated.inc(len(request.generated))
        for counter, count in zip(self._blocks, request.block_counts, strict=True):
            counter.inc(count)
        if request.first_token_at and request.finished_at:
            self._first_token.observe(request.first_token_at - request.submitted_at)
            if (gaps := len(request.generated) - 1) > 0:
                self._per_token.observe((request.finished_at - request.first_token_at) / gaps)
