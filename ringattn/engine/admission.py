"""Which sequences hold pages: who enters, who gives way, and who must wait."""

from collections import Counter

from ringattn.attention.chunking import Chunking
from ringattn.engine.kv_manager import Demand, KVCacheManager, PageTable
from ringattn.engine.prefix_cache import Fidelity
from ringattn.engine.request_queue import RequestQueue
from ringattn.engine.sequence import Sequence

_WORTH_WAITING = 4  # pages that another sequence is about to compute


class Admission:
    def __init__(self, kv: KVCacheManager, chunking: Chunking, max_num_seqs: int) -> None:
        self._kv, self._chunking, self._max_num_seqs = kv, chunking, max_num_seqs
        self.waiting = RequestQueue()
        self.running: dict[Sequence, PageTable] = {}  # in the order in which they entered
        self.refused: list[Sequence] = []  # even alone, they would not fit beside the documents
        # The head of the queue when it last found too few pages, and how many were available then.
        self._short_of_pages: tuple[Sequence, int] | None = None

    def demand(self, sequence: Sequence) -> Demand:
        prefill = self._chunking.prefill(len(sequence.request.prompt), len(sequence.generated))
        # A token must run for its successor to be scored or sampled.
        first_needed = sequence.unscored.start if sequence.unscored else sequence.length
        scored_sparsely = (sequence.request.score_from or sequence.length) <= prefill.sparse.stop
        fidelity = Fidelity.SPARSE_SCORED if scored_sparsely else Fidelity.SPARSE
        return Demand(sequence.tokens, prefill, first_needed - 1, sequence.rope_length, fidelity)

    def grow_answers(self) -> None:
        """Gives each sequence a page for its next token. When they run out, the youngest gives way."""
        for sequence, table in list(self.running.items()):
            while sequence in self.running and not self._kv.grow(table):
                self.preempt(_youngest(list(self.running)))

    def admit(self) -> None:
        """The head of the queue holds up the rest, so that small requests cannot starve a large one."""
        while sequence := self.waiting.next(Counter(other.request.call for other in self.running)):
            if len(self.running) < self._max_num_seqs and self._consider(sequence):
                continue
            victim = self._beyond_fair_share(sequence)
            if victim is None:
                return
            self.preempt(victim)

    def preempt(self, sequence: Sequence) -> None:
        """It resumes later, from whatever of its KV is still cached."""
        self._kv.release(self.leave(sequence), sequence.tokens)
        self.waiting.add(sequence, first=True)

    def leave(self, sequence: Sequence) -> PageTable:
        """Takes it out of the batch. The caller releases or pins its table."""
        sequence.table, self._short_of_pages = None, None
        return self.running.pop(sequence)

    def _consider(self, sequence: Sequence) -> bool:
        """Whether the queue can move on: the sequence has entered, was refused, or awaits its prefix."""
        available = int(self._kv.allocator.available.sum())
        if (
            self._short_of_pages
            and self._short_of_pages[0] is sequence
            and available <= self._short_of_pages[1]
        ):
            return False
        demand = self.demand(sequence)
        match = self._kv.match(demand)
        sequence.awaited = self._prefix_on_its_way(demand, match.length)
        if sequence.awaited:
            return True
        if table := self._kv.admit(demand, match):
            sequence.table = self.running[sequence] = table
            if sequence.cached_tokens is None:
                sequence.cached_tokens = table.length
        elif self._kv.fits_beside_documents(demand):
            self._short_of_pages = sequence, available
            return False
        else:
            self.refused.append(sequence)
        self.waiting.remove(sequence)
        return True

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

    def _beyond_fair_share(self, newcomer: Sequence) -> Sequence | None:
        """The youngest sequence of the largest call, if that would still run as many as the newcomer's."""
        counts = Counter(sequence.request.call for sequence in self.running)
        for call, count in counts.most_common(1):
            if count - 1 > counts[newcomer.request.call]:
                return _youngest([sequence for sequence in self.running if sequence.request.call == call])
        return None


def _youngest(sequences: list[Sequence]) -> Sequence:
    return max(reversed(sequences), key=lambda sequence: sequence.request.arrived_at)
