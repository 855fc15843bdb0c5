"""Options of the benchmark, the evaluations and the planner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ringattn.config.options import Options, option
from ringattn.errors import unknown

MEASURES = ("attention", "prefill", "follow-up", "decode")


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Options):
    measure: Sequence | None = option(None, "May be repeated. Default: all.", choices=MEASURES)
    scaling: str = option("strong", "weak multiplies each length by the ranks.", choices=("strong", "weak"))
    new_tokens: int = option(32, "Tokens of a follow-up, and tokens to decode.", least=1)
    warmup: int = option(1, "Runs before the timed ones.", least=0)
    repeats: int = option(3, "Timed runs, of which the median counts.", least=1)
    trace: bool = option(False, "Also write a torch.profiler trace of rank 0 for each row.")


@dataclass(frozen=True, kw_only=True)
class NeedleOptions(Options):
    mode: Sequence | None = option(
        None, "One needle, or several at once. Default: both.", choices=("single", "several")
    )
    distractors: int = option(3, "With several needles, how many more are never asked for.", least=0)
    trials: int = option(1, "Needles for each length and depth.", least=1)
    seed: int = option(0, "Decides the codes and the made-up text.")
    raw: bool = option(False, "Leave out the chat template.")

    @property
    def modes(self) -> list[str]:
        return list(dict.fromkeys(self.mode or ("single", "several")))


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    max_tokens: int = option(64, "Most tokens of each answer.", least=1)
    raw: bool = option(False, "Continue each prompt, without the chat template.")
    max_drop: float | None = option(
        None, "Most accuracy that may be lost: 0.05 is five points.", least=0, most=1
    )
    min_agreement: float | None = option(None, "Least share of answers that must be equal.", least=0, most=1)
    max_divergence: float | None = option(
        None, "Most that log-probabilities may differ, on average.", least=0
    )


class Card(NamedTuple):
    memory: str
    tflops: float  # assumed: about 60% of the dense 16-bit peak
    link_gb_per_s: float  # assumed, one way, within a host


CARDS = {
    "h100": Card("79GiB", 600, 300),
    "h200": Card("139GiB", 600, 300),
    "b200": Card("178GiB", 1300, 600),
    "a100-80gb": Card("79GiB", 190, 200),
    "a100-40gb": Card("39GiB", 190, 200),
    "l40s": Card("44GiB", 200, 20),
    "rtx4090": Card("23GiB", 100, 10),
}


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    context: int | None = option(
        None, "Tokens of prompt and answer. Default: max_model_len.", least=1, most=2**24
    )
    device_memory: str = option("h100", f"A size like 48GiB, or one of {', '.join(CARDS)}.")
    host_memory: str = option("128GiB", "What each rank has for --kv-offload.")
    gpus_per_host: int = option(8, "Tensor groups stay within a host.", least=1, most=1024)
    tflops: float | None = option(
        None, "What a rank sustains, for the projection. Default: by card.", above=0
    )
    link_gb_per_s: float | None = option(
        None, "Between neighbours. Default: by card, and 25 between hosts.", above=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.device_memory[:1].isdigit() and self.device_memory.lower() not in CARDS:
            raise unknown("card", self.device_memory, CARDS)
