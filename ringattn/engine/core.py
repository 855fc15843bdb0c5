"""The engine core, on rank 0. Every interface adds requests and calls `step`, one thread at a time."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

import torch

from ringattn.config.options import format_size
from ringattn.engine.batching import Advance
from ringattn.engine.commands import Report
from ringattn.engine.executor import Executor
from ringattn.engine.kv_manager import KVCacheManager, PageTable
from ringattn.engine.logprobs import Score
from ringattn.engine.model_runner import ForwardOutput, RankReport
from ringattn.engine.output_processor import OutputProcessor
from ringattn.engine.outputs import Delta
from ringattn.engine.request import Request
from ringattn.engine.sampler import Draw, Sampling
from ringattn.engine.scheduler import Schedule, Scheduler
from ringattn.engine.sequence import Sequence
from ringattn.errors import ContextLengthError, InputError, NoRoomError
from ringattn.kv_cache.allocator import Pages
from ringattn.models import rope


class ForwardInterrupted(KeyboardInterrupt):
    """An interrupt that came while the model ran. The core is in order, and the step will run again."""


class _Executed(NamedTuple):
    output: ForwardOutput
    draws: list[Draw | Exception]  # for the advances that sample: one, and one for each token of a draft


class EngineCore:
    def __init__(self, executor: Executor) -> None:
        """Loads the model on every rank."""
        self.executor, self.processor, self.config = executor, executor.processor, executor.config
        _ = self.processor.eos_tokens  # a damaged tokenizer or config is refused before the weights load
        executor.load()
        self.sizing = executor.runner.sizing
        self.kv = KVCacheManager(
            self.sizing.chunking, executor.runner.pool.pages, self.config.options.enable_prefix_caching
        )
        self.scheduler = self._new_scheduler()
        self._open: dict[Request, OutputProcessor] = {}
        self._aborted: list[Delta] = []
        self._pinned: dict[Request, PageTable] = {}

    @property
    def busy(self) -> bool:
        return bool(self._open or self._aborted)

    @property
    def running(self) -> int:
        """Requests that hold pages. Any thread may ask."""
        return len(self.scheduler.admission.running)

    def add_request(self, request: Request) -> None:
        """Refuses at once what cannot fit beside the documents, whatever else runs or waits."""
        self.check_request(request)
        sequence = self._new_sequence(request)
        if not self.kv.fits_beside_documents(self.scheduler.admission.demand(sequence)):
            raise self._no_room()
        self._open[request] = OutputProcessor(sequence, self.processor)
        self.scheduler.admission.waiting.add(sequence)

    @property
    def places(self) -> int:
        """How many requests the batch has room for, as of the last step. Any thread may ask."""
        return self.scheduler.admission.places

    def holds(self, request: Request) -> bool:
        """Whether it is open, or has pinned its prompt. Any thread may ask."""
        return request in self._open or request in self._pinned

    def is_waiting(self, request: Request) -> bool:
        return request in self._open and self._open[request].sequence.table is None

    def abort(self, request: Request, keep_cached: bool = False) -> None:
        """Ends a request, whose last delta comes with the next step. One that pins loses its KV."""
        if outputs := self._open.pop(request, None):
            self.scheduler.remove(outputs.sequence, finished=False)
            self._aborted.append(outputs.end("cancelled"))
        elif table := self._pinned.pop(request, None):
            self.kv.unpin(table)
        else:
            return
        self.scheduler.admission.pages_were_released()
        if request.pins and not keep_cached:
            self.scheduler.discard(self.scheduler.admission.demand(self._new_sequence(request)))

    def step(self) -> list[Delta]:
        """Schedule, execute, sample, record. Returns a delta for each token, and for any other progress."""
        deltas = []
        if schedule := self.scheduler.schedule():
            started = time.perf_counter()
            try:
                executed = self._execute(schedule)
            except KeyboardInterrupt as interrupt:
                self.scheduler.take_back()
                raise ForwardInterrupted from interrupt
            self.scheduler.record(schedule, time.perf_counter() - started)
            deltas = self._record(schedule, executed)
        for sequence in list(self.scheduler.admission.refused):
            outputs = self._open[sequence.request]
            deltas.append(outputs.end("length") if sequence.generated else outputs.fail(self._no_room()))
            self._finish(sequence, deltas[-1])
        aborted, self._aborted = self._aborted, []
        return aborted + deltas

    def check_request(self, request: Request) -> None:
        """Refuses what even an empty cache could not hold. Any thread may call it."""
        if request.sampling.stops:
            self.processor.require_tokenizer()
        chunking, sequence = self.sizing.chunking, self._new_sequence(request)
        needed = chunking.blocks(sequence.most_kv_tokens)
        if needed > self.kv.allocator.capacity:
            need = format_size(-(-needed // chunking.ranks) * self.sizing.page_bytes)
            budget = format_size(self.kv.allocator.pages_per_rank * self.sizing.page_bytes)
            raise ContextLengthError.of(
                f"{len(request.prompt):,} prompt tokens and {sequence.max_tokens:,} new ones make",
                len(request.prompt) + sequence.max_tokens,
                self.longest_sequence,
                f"They need {need} of KV on each of {chunking.ranks} rank(s), but the memory budget is "
                f"{budget}. Use more ranks or fewer tokens, raise --kv-cache-memory, or add --kv-offload.",
            )

    @property
    def longest_sequence(self) -> int:
        """Within the model's limit and an empty cache."""
        return min(self.config.max_model_len, self.kv.allocator.capacity * self.sizing.chunking.block_size)

    def pinned_pages(self, request: Request) -> Pages:
        if request not in self._pinned:
            raise InputError(
                "The document's KV is being prefilled. Try again once it has answered a question."
            )
        return self._pinned[request].pages

    def pin_from(self, request: Request, fill: Callable[[Pages, int], None]) -> None:
        """Pins a prompt without running it. `fill` gets its pages, and writes KV from a position on."""
        self.check_request(request)
        sequence, admission = self._new_sequence(request), self.scheduler.admission
        demand = admission.demand(sequence)._replace(reusable=sequence.length)
        if not self.kv.fits_beside_documents(demand):
            raise self._no_room()
        table = None
        if not admission.crowded_out_by(sequence):
            table = self.kv.admit(demand, self.kv.match(demand), copies=False)
        if table is None:
            raise NoRoomError("Open requests need the pages that this needs. Try again once they have ended.")
        try:
            fill(table.pages, table.length)
        except InputError:
            self.kv.release(table, demand.tokens)
            raise
        table.length = len(demand.tokens)
        self.kv.pin(table)
        self._pinned[request] = table

    def reports(self) -> list[RankReport]:
        resident, ways = self.executor.runner.pool.resident, self.config.options.tensor_parallel
        reports = []
        for rank, figures in enumerate(self.executor.run(Report())):
            pages, offloaded = self.kv.allocator.held(rank // ways, resident)
            tokens, size = pages * self.sizing.chunking.block_size, self.sizing.page_bytes
            reports.append(RankReport(tokens, pages * size, offloaded * size, **figures))
        return reports

    def reset(self) -> None:
        """Drops every open request, and all KV but the documents'. It mends any half-finished call."""
        self.executor.require_open()
        self._open, self._aborted = {}, []
        self.kv.rebuild(list(self._pinned.values()))
        self.scheduler = self._new_scheduler()

    def _new_scheduler(self) -> Scheduler:
        return Scheduler(
            self.kv, self.sizing.chunking, self.config.options.max_num_seqs, self.sizing.drafting
        )

    def _new_sequence(self, request: Request) -> Sequence:
        length = len(request.prompt)
        # An answer ends at the limit. A prompt that fills it still has a valid next token.
        max_tokens = min(request.sampling.max_tokens, max(1, self.config.max_model_len - length))
        return Sequence(request, max_tokens, rope.rope_length(self.config.arch.rope, length))

    def _execute(self, schedule: Schedule) -> _Executed:
        output = self.executor.run(schedule.batch)
        rows = [
            row
            for advance in schedule.advances
            if advance.samples
            for row in self._open[advance.sequence.request].sampler_rows(advance.draft)
        ]
        try:
            with torch.inference_mode():  # as the logits were made, so that processors may change them
                sampling = Sampling(output.logits, rows) if rows else None
        except Exception as error:  # such as no memory for the sort; the ranks are in order all the same
            self.executor.end_step()
            return _Executed(output, [error] * len(rows))
        self.executor.end_step()  # the step's one wait for the device
        return _Executed(output, sampling.results() if sampling else [])

    def _record(self, schedule: Schedule, executed: _Executed) -> list[Delta]:
        output, draws = executed.output, iter(executed.draws)
        deltas: list[Delta] = []
        for advance, scores in zip(schedule.advances, output.scores, strict=True):
            own = list(islice(draws, 1 + len(advance.draft))) if advance.samples else [None]
            deltas += self._record_advance(advance, scores, output.blocks, own)
        return deltas

    def _record_advance(
        self,
        advance: Advance,
        scores: list[Score],
        blocks: tuple[int, int],
        draws: Iterable[Draw | Exception | None],
    ) -> Iterator[Delta]:
        """A later draw counts only while the draft has equalled the draws before it."""
        sequence, settings = advance.sequence, self.config.arch.rope
        for draw, guess in zip_longest(draws, advance.draft):
            delta = self._open[sequence.request].record(advance.table.length, scores, blocks, draw)
            yield delta
            if delta.finish_reason:
                self._finish(sequence, delta)
                return
            if delta.token_ids and rope.voids_keys(settings, sequence.length):
                self.scheduler.admission.preempt(sequence)
                sequence.rope_length = rope.rope_length(settings, sequence.length)
                return
            if delta.token_ids != (guess,):
                return
            self.scheduler.accept_draft_token(advance)

    def _finish(self, sequence: Sequence, delta: Delta) -> None:
        del self._open[sequence.request]
        if sequence.request.pins and not delta.error:
            table = self.scheduler.admission.leave(sequence)
            self.kv.pin(table)
            self._pinned[sequence.request] = table
        else:
            self.scheduler.remove(sequence, finished=True)

    def _no_room(self) -> NoRoomError:
        return NoRoomError(
            f"The KV cache has no room for this beside {self.kv.documents} document(s). "
            "Delete one, or send fewer tokens.",
            "A larger --kv-cache-memory also helps.",
        )
