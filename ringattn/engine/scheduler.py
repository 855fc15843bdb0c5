"""Rank 0's decisions: which tokens run next, and on which pages. It executes nothing."""

from typing import NamedTuple

from ringattn.attention.chunking import Chunking
from ringattn.engine.admission import Admission
from ringattn.engine.batching import Advance, to_appends
from ringattn.engine.commands import ForwardBatch
from ringattn.engine.kv_manager import Demand, KVCacheManager, PageTable
from ringattn.engine.prompt_lookup import Drafting
from ringattn.engine.sequence import Sequence

_SHORT_SHARE = 0.5  # seconds that decodes and short prompts may run for each second of a long prefill


class Schedule(NamedTuple):
    batch: ForwardBatch
    advances: list[Advance]  # one for each append


class Scheduler:
    def __init__(self, kv: KVCacheManager, chunking: Chunking, max_num_seqs: int, drafting: Drafting) -> None:
        self._kv, self._chunking, self._drafting = kv, chunking, drafting
        self.admission = Admission(kv, chunking, max_num_seqs)
        self._short_seconds = 0.0  # what short work may still take before the next long chunk
        self._oldest_turn = False

    def schedule(self) -> Schedule | None:
        """One chunk of a long prompt, or one batch of decodes and short prompts. None if nothing runs."""
        self.admission.grow_answers()
        self.admission.admit()
        running = self.admission.running
        if not running:
            return None
        long: list[Advance] = []
        short: list[Advance] = []
        for sequence, table in running.items():
            advance = Advance(sequence, table, self._next_positions(sequence, table))
            if self._chunking.rotates(advance.positions, table.demand.prefill):
                long.append(advance)
            else:
                short.append(advance)

        rotates = bool(long) and (not short or self._short_seconds <= 0)
        if rotates:
            advances = [self._next_chunk(long)]
        else:
            advances = self._with_drafts(self._short_batch(short))
            for advance in long:
                advance.sequence.has_company = True
        batch = ForwardBatch(
            appends=to_appends(advances, self._chunking.block_size),
            page_copies=[table.page_copy for table in running.values() if table.page_copy],
            rotates=rotates,
            sparse=rotates and advances[0].positions.start in advances[0].table.demand.prefill.sparse,
        )
        return Schedule(batch, advances)

    def record(self, schedule: Schedule, seconds: float) -> None:
        """The step has run."""
        if schedule.batch.rotates:
            self._short_seconds = _SHORT_SHARE * seconds
        else:
            self._short_seconds -= seconds
        for table in self.admission.running.values():
            table.page_copy = None
        for _, table, positions, _ in schedule.advances:
            table.length = positions.stop
            if positions.stop <= table.demand.prefill.length:
                self._kv.commit(table, table.demand.tokens)

    def accept_draft_token(self, advance: Advance) -> None:
        """The next token of its draft was right, so that token's KV counts."""
        advance.table.length += 1

    def take_back(self) -> None:
        """The step may have run in part. Its tokens can run again, but a copy's source may be overwritten."""
        for sequence, table in self.admission.running.items():
            counted = sequence.cached_tokens == table.length
            self._kv.cancel_copy(table)
            if counted:
                sequence.cached_tokens = table.length

    def remove(self, sequence: Sequence, finished: bool) -> None:
        """From wherever it is. Its KV stays cached, unless it belongs to a document that was deleted."""
        if sequence.table:
            self._kv.release(self.admission.leave(sequence), sequence.tokens, finished)
        elif sequence in self.admission.refused:
            self.admission.refused.remove(sequence)
        else:
            self.admission.waiting.remove(sequence)
        for document in sequence.deleted_documents:
            self._kv.discard(document)

    def discard(self, document: Demand) -> None:
        """Evicts a deleted document's KV: now, and what requests still read when they end."""
        self._kv.discard(document)
        for sequence in [*self.admission.running, *self.admission.waiting]:
            if sequence.request.prompt.common_length(document.tokens) == len(document.tokens):
                sequence.deleted_documents.append(document)

    def _next_positions(self, sequence: Sequence, table: PageTable) -> range:
        chunking, prefill = self._chunking, table.demand.prefill
        if table.length >= prefill.length:
            return range(table.length, table.length + 1)
        new = range(table.length, chunking.next_stop(table.length, prefill))
        if sequence.has_company and len(new) == chunking.chunk_tokens and new.stop < prefill.length:
            new = new[: len(new) // 2]  # half a zigzag is as even, and halves the wait of others
        return self._within_each_ranks_chunk(new, table)

    def _within_each_ranks_chunk(self, new: range, table: PageTable) -> range:
        """Halves a step that gives a rank too much. In a full cache, pages lie where there was room."""
        chunking = self._chunking
        most_pages = chunking.blocks(chunking.chunk_tokens // chunking.ranks) + 1
        first_block = new.start // chunking.block_size
        while chunking.rotates(new, table.demand.prefill):
            pages = table.pages[first_block : chunking.blocks(new.stop)]
            if self._kv.allocator.by_rank(pages).max() <= most_pages:
                break
            new = range(new.start, (first_block + len(pages) // 2) * chunking.block_size)
        return new

    def _next_chunk(self, long: list[Advance]) -> Advance:
        """The oldest and the shortest take turns: neither kind can starve the other."""
        self._oldest_turn = not self._oldest_turn
        if self._oldest_turn:
            return long[0]
        return min(long, key=lambda advance: advance.table.demand.prefill.length - advance.table.length)

    def _short_batch(self, short: list[Advance]) -> list[Advance]:
        """Every decode, and prompts while there is room."""
        batch, room = [], self._chunking.batch_tokens
        for advance in short:
            count = len(advance.positions)
            if count == 1:
                batch.append(advance)
            elif count <= room:
                batch.append(advance)
                room -= count
        return batch

    def _with_drafts(self, batch: list[Advance]) -> list[Advance]:
        """The decodes share what room the step has left. A draft takes no page, so it displaces nobody."""
        room = self._drafting.step_tokens - sum(len(advance.positions) for advance in batch)
        drafted = []
        for index, (sequence, table, positions, _) in enumerate(batch):
            most = min(
                self._drafting.tokens,
                room // (len(batch) - index),
                sequence.most_kv_tokens - positions.stop,
                -positions.stop % self._chunking.block_size,
            )
            decodes = positions.start >= table.demand.prefill.length
            draft = sequence.lookup.draft(sequence.generated, most) if decodes and most > 0 else []
            drafted.append(Advance(sequence, table, positions, tuple(draft)))
            room -= len(draft)
        return drafted
