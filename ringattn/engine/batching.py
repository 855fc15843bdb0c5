"""From the scheduler's choice to the forward batch that every rank gets."""

from typing import NamedTuple

from ringattn.engine.commands import Append
from ringattn.engine.kv_manager import PageTable
from ringattn.engine.sequence import Sequence
from ringattn.kv_cache.allocator import Pages
from ringattn.tokenizer.token_ids import common_length


class Advance(NamedTuple):
    """One sequence's part in a step."""

    sequence: Sequence
    table: PageTable
    positions: range
    draft: tuple[int, ...] = ()  # guesses at the next tokens, which run too, within the same page

    @property
    def samples(self) -> bool:
        return self.positions.stop == self.sequence.length and self.sequence.max_tokens > 0


def to_appends(advances: list[Advance], page_size: int) -> list[Append]:
    """Sorts `advances` so that those that share pages are neighbours, and sends each shared page once."""
    advances.sort(key=lambda advance: advance.table.pages.tobytes())
    appends = []
    previous = advances[0].table.pages[:0]
    for advance in advances:
        pages = advance.table.pages[: advance.positions[-1] // page_size + 1]
        appends.append(_append(advance, pages, common_length(previous, pages)))
        previous = pages
    return appends


def _append(advance: Advance, pages: Pages, shared: int) -> Append:
    sequence, table, new, draft = advance
    known, unscored = table.demand.tokens, sequence.unscored
    is_prefill = new.start < table.demand.prefill.length
    tokens = known.between(new.start, new.stop).tolist() if is_prefill else sequence.generated[-1:]
    # A token is scored by the one before it.
    scored = range(max(unscored.start, new.start + 1), min(unscored.stop, new.stop + 1))
    return Append(
        start=new.start,
        tokens=[*tokens, *draft],
        shared_pages=shared,
        own_pages=pages[shared:].tobytes(),
        rope_length=sequence.rope_length,
        sampled=1 + len(draft) if advance.samples else 0,
        targets=known.between(scored.start, scored.stop).tolist() if scored else [],
        first_scored=scored.start - 1 - new.start,
        top=sequence.request.top_logprobs or 0,
    )
