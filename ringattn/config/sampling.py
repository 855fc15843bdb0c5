"""Options of one request."""

from collections.abc import Sequence
from dataclasses import dataclass

from ringattn.config.options import Options, option
from ringattn.errors import InputError


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    max_tokens: int = option(256, "Most tokens to generate.", least=0)
    temperature: float = option(0.0, "0 always takes the likeliest token.", least=0)
    top_p: float = option(1.0, "Sample from the likeliest tokens that hold this share.", above=0, most=1)
    top_k: int = option(0, "Sample from this many of the likeliest tokens; 0 or -1 for all.", least=-1)
    seed: int | None = option(None, "Makes sampling repeatable.")
    stop: Sequence | None = option(None, "End the answer before this text. May be given several times.")
    ignore_eos: bool = option(False, "Go on past an end-of-sequence token.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(stop, str) and stop for stop in self.stops):
            raise InputError(f"stop must be one or more non-empty strings, not {self.stop!r}.")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
