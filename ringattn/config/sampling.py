"""Options of one request."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ringattn.config.options import Options, option
from ringattn.errors import InputError

log = logging.getLogger(__name__)

_FROM_CHECKPOINT = ("temperature", "top_p", "top_k", "repetition_penalty")
# Other settings of a generation_config.json that would change an answer, each with the value that does not.
_NOT_APPLIED = {
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "suppress_tokens", "bad_words_ids"), None),
    **dict.fromkeys(("typical_p", "num_beams"), 1),
}


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    max_tokens: int = option(256, "Most tokens to generate.", least=0)
    temperature: float = option(0.0, "0 always takes the likeliest token.", least=0)
    top_p: float = option(1.0, "Sample from the likeliest tokens that hold this share.", above=0, most=1)
    top_k: int = option(0, "Sample from this many of the likeliest tokens; 0 or -1 for all.", least=-1)
    repetition_penalty: float = option(
        1.0, "Above 1, makes the tokens of the prompt and of the answer less likely.", least=0.01, most=100
    )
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


def checkpoint_sampling(generation_config: dict[str, Any]) -> dict[str, Any]:
    """The options of a generation_config.json that apply where a request names none. It logs them."""
    given, values = {key: value for key, value in generation_config.items() if value is not None}, {}
    for name in filter(given.__contains__, _FROM_CHECKPOINT):
        try:
            SamplingOptions(**{name: given[name]})
            values[name] = given[name]
        except InputError as error:
            log.warning("Not applied from generation_config.json: %s", error)
    if others := [name for name, neutral in _NOT_APPLIED.items() if given.get(name, neutral) != neutral]:
        log.warning("Not applied from generation_config.json: %s", ", ".join(others))
    if values:
        listed = ", ".join(f"{name}={value}" for name, value in values.items())
        log.info(f"Defaults from generation_config.json: {listed}")
    return values
