"""Rank 0's decisions: which requests enter, what they reuse, and which tokens run next."""

import time
from dataclasses import dataclass

from ringattn.config.options import format_size
from ringattn.config.sampling import SamplingOptions
from ringattn.engine.commands import Append, Extend
from ringattn.engine.executor import Executor
from ringattn.engine.model_runner import Output
from ringattn.engine.prefix_cache import Node, Path, PrefixCache, cut, length, sparse_until
from ringattn.engine.request import Request
from ringattn.errors import InputError
from ringattn.models.rope import rope_length

_ANSWER_ROOM = 1024  # tokens reserved at first; a longer answer enters again, and reuses its own KV
_SHORT_SHARE = 0.5  # seconds that decodes and short prompts may run for each second of a long prefill


@dataclass(eq=False)
class Running:
    request: Request
    path: Path
    prompt_length: int  # the request's length when it entered
    has_company: bool = False  # short work has run during its prefill, so more may come

    @property
    def node(self) -> Node:
        return self.path[-1].node


class Scheduler:
    def __init__(self, executor: Executor) -> None:
        self._executor, self._options = executor, executor.options
        self._sizing, self._rope = executor.runner.sizing, executor.processor.arch.rope
        self.chunking = self._sizing.chunking
        self.tree = PrefixCache(executor.run, self.chunking, executor.runner.kv_capacity)
        self.waiting: list[Request] = []
        self.running: list[Running] = []
        self.pinned: dict[str, Path] = {}
        self._short_seconds = 0.0  # what short work may still take before the next long chunk
        self._oldest_turn = False

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def in_use(self) -> list[Path]:
        return [*self.pinned.values(), *(entry.path for entry in self.running)]

    def warm_up(self) -> None:
        """Runs each kind of step once, so that no request waits for a compiler or for NCCL to connect."""
        processor, chunking = self._executor.processor, self.chunking
        block = chunking.block_size
        # A chunk and a half gives ragged tiles, whole ones, and merges; then come a short prompt and decodes.
        for count in (3 * chunking.chunk_tokens // 2 + 2 * block + 3, block + 1, 1):
            count = min(count, processor.max_model_len - 3, self.tree.capacity - 3)
            if count > 0:
                self.submit(Request(processor, [0] * count, SamplingOptions(max_tokens=3, ignore_eos=True)))
            while self.busy:
                self.step()
            self.tree.clear(self.in_use)

    def answer_room(self, prompt_length: int) -> int:
        """The longest answer that is sure to fit after such a prompt, in the limit and in an empty cache."""
        longest = self.chunking.longest(self.tree.capacity - self.chunking.block_size)
        return max(1, min(self._executor.processor.max_model_len, longest) - prompt_length)

    def check_fit(self, request: Request) -> None:
        """Refuses a request that even an empty cache could not hold. Any thread may call it."""
        needed = self.chunking.fullest(len(request.prompt), request.final_length)
        if needed > self.tree.capacity:
            need, budget = (
                format_size(n * self._sizing.kv_token_bytes) for n in (needed, self.tree.capacity)
            )
            raise InputError(
                f"{len(request.prompt):,} prompt tokens and {request.max_tokens:,} new ones need {need} "
                f"of KV on each of {self.chunking.ranks} rank(s), but the memory budget is {budget}. "
                "Use more ranks or fewer tokens, raise --kv-cache-memory, or add --kv-offload."
            )

    def submit(self, request: Request) -> None:
        self.check_fit(request)
        request.start_clock()
        self.waiting.append(request)

    def unpin(self, name: str) -> None:
        """Frees a document's KV, as far as no running request reads it."""
        if path := self.pinned.pop(name, None):
            self.tree.clear(self.in_use, under=path[0].node)

    def step(self) -> None:
        """Runs one chunk of a long prompt, or one batch of decodes and short prompts."""
        self.drop_cancelled()
        self._admit()
        steps = {entry: self._next_positions(entry) for entry in self.running}
        long = [entry for entry, new in steps.items() if self.chunking.rotates(new, entry.prompt_length)]
        short = [entry for entry in steps if entry not in long]
        started = time.perf_counter()
        if short and (not long or self._short_seconds > 0):
            self._extend({entry: steps[entry] for entry in self._batch(short, steps)}, rotates=False)
            self._short_seconds -= time.perf_counter() - started
            for entry in long:
                entry.has_company = True
        elif long:
            # The oldest and the shortest take turns: neither kind can starve the other.
            self._oldest_turn = not self._oldest_turn
            entry = long[0] if self._oldest_turn else min(long, key=lambda e: e.prompt_length - e.node.filled)
            self._extend({entry: steps[entry]}, rotates=True)
            self._short_seconds = _SHORT_SHARE * (time.perf_counter() - started)

    def drop_cancelled(self) -> None:
        for request in [request for request in self.waiting if request.cancelled]:
            self.waiting.remove(request)
            request.finish("cancelled")
        for entry in [entry for entry in self.running if entry.request.cancelled]:
            self._leave(entry)
            entry.request.finish("cancelled")

    def _admit(self) -> None:
        """In order of arrival, so that small requests cannot keep memory from a large one for ever."""
        for request in list(self.waiting):
            if len(self.running) >= self._options.max_num_seqs:
                return
            tokens = request.prompt + request.generated
            prefix = self._reusable(request, tokens)
            if prefix is None:
                continue
            try:
                if not self._enter(request, tokens, prefix):
                    return
            except InputError as error:
                request.finish("error", error)
            self.waiting.remove(request)

    def _reusable(self, request: Request, tokens: list[int]) -> Path | None:
        if not self._options.enable_prefix_caching:
            return []
        # A token must run for its successor to be scored or sampled.
        first_needed = len(tokens) if request.generated else request.score_from or len(tokens)
        prefix = self.tree.match(tokens[: first_needed - 1], rope_length(self._rope, len(tokens)))
        if not prefix or not self.chunking.sparse:
            return prefix
        # Sparse steps need segments of whole blocks, and what should be exact cannot use sparse KV.
        stop = length(prefix) // self.chunking.block_size * self.chunking.block_size
        exact_from = self.chunking.sparse_span(len(tokens)).stop
        return cut(prefix, min(stop, exact_from) if sparse_until(prefix) > exact_from else stop)

    def _enter(self, request: Request, tokens: list[int], prefix: Path) -> bool:
        """Whether the request has left the queue."""
        stop, limit = request.final_length, rope_length(self._rope, len(tokens))
        if self._rope.type == "longrope":  # past its boundary, everything is prefilled again
            stop = min(stop, limit)
        renewable = self._options.enable_prefix_caching and self._rope.type != "dynamic"
        if renewable:
            stop = min(stop, len(tokens) + max(_ANSWER_ROOM, len(request.generated)))
        path = self.tree.grow(prefix, tokens, stop, limit, self.in_use)
        if path is None and not self.running:
            # Waiting would free nothing. So ask for less room, then for a fresh and thus even layout.
            shorter = min(stop, len(tokens) + self.chunking.block_size) if renewable else stop
            path = self.tree.grow(prefix, tokens, shorter, limit, self.in_use)
            if path is None:
                prefix, path = [], self.tree.grow([], tokens, shorter, limit, self.in_use)
            if path is None and request.generated:
                request.end_early()
                return True
            if path is None:
                raise InputError(
                    f"The KV cache has no room for this request beside {len(self.pinned)} document(s). "
                    "Delete one, ask for fewer tokens, or raise --kv-cache-memory."
                )
        if path is None:
            return False
        self.running.append(Running(request, path, len(tokens)))
        if not request.generated:
            request.cached_tokens = request.prefilled = length(prefix)
        return True

    def _next_positions(self, entry: Running) -> range:
        start = entry.node.filled
        prefilling = start < entry.prompt_length
        new = range(start, self.chunking.next_stop(start, entry.prompt_length) if prefilling else start + 1)
        # Half a zigzag still gives each rank as many tokens, and halves the wait of others.
        halved = (
            entry.has_company and len(new) == self.chunking.chunk_tokens and new.stop < entry.prompt_length
        )
        return new[: len(new) // 2] if halved else new

    def _batch(self, short: list[Running], steps: dict[Running, range]) -> list[Running]:
        """Every decode, and prompts while there is room. Sequences that share KV stand side by side."""
        batch, room = [], self.chunking.batch_tokens
        for entry in short:
            if len(steps[entry]) == 1 or len(steps[entry]) <= room:
                batch.append(entry)
                room -= len(steps[entry]) if len(steps[entry]) > 1 else 0
        return sorted(batch, key=lambda entry: [node.segment for node, _ in entry.path])

    def _extend(self, steps: dict[Running, range], rotates: bool) -> None:
        appends = [self._append(entry, new) for entry, new in steps.items()]
        sparse = any(
            new.start in self.chunking.sparse_span(entry.prompt_length) for entry, new in steps.items()
        )
        outputs = self._executor.run(Extend(appends, rotates, sparse))
        for (entry, new), output in zip(steps.items(), outputs, strict=True):
            self._record(entry, new, output)

    def _append(self, entry: Running, new: range) -> Append:
        request = entry.request
        scoring = request.score_from is not None and not request.generated
        first_scored = max(new.start, (request.score_from or 1) - 1)
        return Append(
            path=[(node.segment, min(stop, new.stop)) for node, stop in entry.path],
            tokens=request.tokens(new),
            rope_length=rope_length(self._rope, request.length),
            wants_logits=new.stop == request.length and request.max_tokens > 0,
            targets=request.prompt[first_scored + 1 : new.stop + 1] if scoring else [],
            first_scored=first_scored - new.start,
            top=request.top_logprobs or 0,
        )

    def _record(self, entry: Running, new: range, output: Output) -> None:
        request, node = entry.request, entry.node
        if new.start >= entry.prompt_length:
            node.tokens += request.tokens(new)
        node.filled = new.stop
        request.block_counts = (
            request.block_counts[0] + output.blocks[0],
            request.block_counts[1] + output.blocks[1],
        )
        request.prefilled = max(request.prefilled, min(new.stop, len(request.prompt)))
        reason, error = None, None
        try:
            request.add_prompt_scores(output.scores)
            if new.stop == request.length:
                reason = "length" if output.logits is None else request.add_token(output.logits)
        except InputError as failure:
            reason, error = "error", failure

        if reason:
            path = self._leave(entry)
            if request.pin and not error and not request.cancelled:
                self.pinned[request.pin] = path
            request.finish(reason, error)
            return
        if node.filled == node.layout.stop:
            self._leave(entry)
            self.waiting.insert(0, request)
        request.notify()

    def _leave(self, entry: Running) -> Path:
        self.running.remove(entry)
        return self.tree.release(entry.path, keep=self._options.enable_prefix_caching)
