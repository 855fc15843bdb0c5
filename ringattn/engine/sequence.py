"""A request's state inside the engine core."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from ringattn.engine.kv_manager import Demand, PageTable
from ringattn.engine.prompt_lookup import PromptLookup
from ringattn.engine.request import Request
from ringattn.tokenizer.token_ids import TokenIds


@dataclass(eq=False)
class Sequence:
    request: Request
    max_tokens: int
    rope_length: int
    generated: list[int] = field(default_factory=list)
    scored_tokens: int = 0  # of the prompt, from `request.score_from` on

    # The scheduler's.
    table: PageTable | None = None  # while it runs
    cached_tokens: int | None = None  # set when it first enters
    has_company: bool = False  # short work has run during its prefill, so more may come
    waits_while: Callable[[], bool] | None = None  # meanwhile, later calls may pass it
    deleted_documents: list[Demand] = field(default_factory=list)  # whose KV goes when this one ends

    @cached_property
    def prompt_length(self) -> int:
        return len(self.request.prompt)

    @cached_property
    def lookup(self) -> PromptLookup:
        return PromptLookup(self.request.prompt)

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.generated)

    @property
    def most_kv_tokens(self) -> int:
        """With its longest answer, whose last token never runs."""
        return self.prompt_length + max(self.max_tokens - 1, 0)

    @property
    def tokens(self) -> TokenIds:
        return self.request.prompt.extended(self.generated)

    @property
    def unscored(self) -> range:
        """The positions of the prompt's tokens that are yet to be scored."""
        if self.request.score_from is None:
            return range(0)
        return range(self.request.score_from + self.scored_tokens, self.prompt_length)
