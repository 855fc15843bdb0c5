"""Which sequences hold pages: who enters, who gives way, and who must wait."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator

from ringattn.attention.chunking import Chunking
from ringattn.engine.kv_manager import Demand, KVCacheManager, PageTable
from ringattn.engine.prefix_cache import Fidelity, Match
from ringattn.engine.request_queue import RequestQueue
from ringattn.engine.sequence import Sequence

_WORTH_WAITING = 4  # pages that another sequence is about to compute
_PREFILL_GAIN = 16  # tokens that a prefill computes in the time of one decode, at the least


class Admission:
    def __init__(self, kv: KVCacheManager, chunking: Chunking, max_num_seqs: int) -> None:
        self._kv, self._chunking, self._max_num_seqs = kv, chunking, max_num_seqs
        self.waiting = RequestQueue()
        self.running: dict[Sequence, PageTable] = {}  # in the order in which they entered
        self.refused: list[Sequence] = []  # even alone, they would not fit beside the documents
        self._short_of_pages: set[Sequence] = set()  # not worth another look until some are released
        self.places = max_num_seqs  # fewer while the pages hold no more sequences

    def demand(self, sequence: Sequence) -> Demand:
        prefill = self._chunking.prefill(sequence.prompt_length, len(sequence.generated))
        # A token must run for its successor to be scored or sampled.
        first_needed = sequence.unscored.start if sequence.unscored else sequence.length
        scored_sparsely = (sequence.request.score_from or sequence.length) <= prefill.sparse.stop
        fidelity = Fidelity.SPARSE_SCORED if scored_sparsely else Fidelity.SPARSE
        return Demand(sequence.tokens, prefill, first_needed - 1, sequence.rope_length, fidelity)

    def grow_answers(self) -> None:
        """Gives each sequence a page for its next token. When they run out, the youngest gives way."""
        for sequence, table in list(self.running.items()):
            while sequence in self.running and not self._kv.grow(table):
                self.preempt(_by_age(self.running)[-1])

    def admit(self) -> None:
        """One that is short of pages holds up all that arrived after it, so that they cannot starve it."""
        before = math.inf
        while sequence := self.waiting.next(self._running_by_call(), before):
            if self._is_full and next(self._beyond_fair_share(sequence), None) is None:
                break
            if sequence not in self._short_of_pages:
                self._consider(sequence)
            if sequence in self._short_of_pages:
                before = sequence.request.arrived_at
        self.places = self._max_num_seqs if before == math.inf else len(self.running)

    def preempt(self, sequence: Sequence) -> None:
        """It resumes later, from whatever of its KV is still cached."""
        self._kv.release(self.leave(sequence), sequence.tokens)
        self.waiting.add(sequence, first=True)

    def leave(self, sequence: Sequence) -> PageTable:
        """Takes it out of the batch. The caller releases or pins its table."""
        sequence.table = None
        self.pages_were_released()
        return self.running.pop(sequence)

    def pages_were_released(self) -> None:
        self._short_of_pages.clear()

    def crowded_out_by(self, document: Sequence) -> Sequence | None:
        """An older request that might not fit to its end once this is pinned. A pin never gives way."""
        about_to_pin = [document, *(sequence for sequence in self.running if sequence.request.pins)]
        pinned = sum(self._kv.unpinned_pages(self.demand(sequence)) for sequence in about_to_pin)
        for other in [*self.running, *self.waiting]:
            if other.request.arrived_at < document.request.arrived_at:
                growth = self._chunking.blocks(other.most_kv_tokens) - self._chunking.blocks(other.length)
                if not self._kv.fits_beside_documents(self.demand(other), pinned + growth):
                    return other
        return None

    @property
    def _is_full(self) -> bool:
        return len(self.running) >= self._max_num_seqs

    def _running_by_call(self) -> Counter[Hashable]:
        return Counter(sequence.request.call for sequence in self.running)

    def _consider(self, sequence: Sequence) -> None:
        """The sequence waits for another, enters, is refused, has others give way, or is short of pages."""
        demand = self.demand(sequence)
        match = self._kv.match(demand)
        sequence.waits_while = self._reason_to_wait(sequence, demand, match)
        if sequence.waits_while:
            return
        if not self._is_full and (table := self._kv.admit(demand, match)):
            self.waiting.remove(sequence)
            sequence.table = self.running[sequence] = table
            if sequence.cached_tokens is None:
                sequence.cached_tokens = table.length
        elif not self._kv.fits_beside_documents(demand):
            self.waiting.remove(sequence)
            self.refused.append(sequence)
        elif victims := self._enough_to_let_in(sequence, demand, match):
            for victim in victims:
                self.preempt(victim)
        else:
            self._short_of_pages.add(sequence)

    def _reason_to_wait(self, sequence: Sequence, demand: Demand, match: Match) -> Callable[[], bool] | None:
        """A test that holds for as long as the sequence should wait for another."""
        if sequence.request.pins and (older := self.crowded_out_by(sequence)):
            return lambda: older in self.running or older in self.waiting
        if coming := self._prefix_on_its_way(demand, match.length):
            leader, position = coming
            return lambda: leader.table is not None and leader.table.length < position
        return None

    def _prefix_on_its_way(self, demand: Demand, cached: int) -> tuple[Sequence, int] | None:
        """A running sequence that will soon have computed much more of these tokens, and how many."""
        if not self._kv.caching:
            return None
        least = _WORTH_WAITING * self._chunking.block_size
        for other, table in self.running.items():
            ready = max(cached, table.length)
            if (
                table.demand.rope_length == demand.rope_length
                and table.demand.prefill.length - ready >= least
            ):
                coming = min(table.demand.tokens.common_length(demand.tokens), demand.reusable)
                if coming - ready >= least:
                    return other, coming
        return None

    def _enough_to_let_in(self, newcomer: Sequence, demand: Demand, match: Match) -> list[Sequence]:
        """Those that should give way to it. None do in vain, as they would if they shared their pages."""
        missing, victims = self._kv.missing_pages(demand, match), []
        for victim in self._beyond_fair_share(newcomer):
            victims.append(victim)
            missing -= self._kv.pages_freed_for(match, self.running[victim])
            if missing <= 0:
                return victims
        return []

    def _beyond_fair_share(self, newcomer: Sequence) -> Iterator[Sequence]:
        """Those that the newcomer may displace, in order.

        Each is the youngest of the largest call. That call must keep as many as the newcomer's will have.
        """
        calls: dict[Hashable, list[Sequence]] = {newcomer.request.call: []}
        for sequence in _by_age(self.running):
            calls.setdefault(sequence.request.call, []).append(sequence)
        share = len(calls[newcomer.request.call]) + 1
        while len(largest := max(calls.values(), key=len)) > share:
            if self._can_give_way(victim := largest.pop()):
                yield victim

    def _can_give_way(self, sequence: Sequence) -> bool:
        """Without prefix caching it loses its KV, so it must have decoded for longer than that takes."""
        table = self.running[sequence]
        return (
            self._kv.caching or (table.length - table.demand.prefill.length) * _PREFILL_GAIN >= table.length
        )


def _by_age(sequences: Iterable[Sequence]) -> list[Sequence]:
    """The oldest first."""
    return sorted(sequences, key=lambda sequence: sequence.request.arrived_at)
