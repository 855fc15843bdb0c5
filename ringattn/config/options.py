"""Engine and sampling options, setting once for Python, the command line and config files."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, NamedTuple, Self, get_args

from ringattn.errors import InputError, unknown

SPARSE_THRESHOLD = 0.02
DTYPES = ("bfloat16", "float16", "float32")
BACKENDS = ("flash3", "flash4", "cudnn", "flash2", "torch-flash", "efficient", "onednn", "torch-cpu")


def option(default: Any, help: str, **rules: Any) -> Any:
    """A field with its help text. `rules` may hold `choices`, `least`, `above` and `most`."""
    return field(default=default, metadata={"help": help, **rules})


def parse_size(size: int | str) -> int:
    """Bytes in `4096`, `"512MiB"` or `"80GB"`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", str(size), re.IGNORECASE)
    if not match:
        raise InputError(f"{size!r} is not a size. Write it like 512MiB or 40GiB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index((prefix or " ").upper()))


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size:.0f} B"


def without_repeats(pairs: list[tuple[Any, Any]], origin: object) -> dict[Any, Any]:
    """A mapping from a file. Parsers would let the last of two equal keys win."""
    for key, count in Counter(str(key).replace("-", "_") for key, _ in pairs).items():
        if count > 1:
            raise InputError(f"{origin} sets {key} twice.")
    return dict(pairs)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field against its type and its rules."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            _check(
                setting.name,
                getattr(self, setting.name),
                get_args(setting.type) or (setting.type,),
                setting.metadata,
            )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        names = [setting.name for setting in fields(cls)]
        for name in values:
            if name not in names:
                raise unknown("option", name, names)
        return cls(**values)


def _check(name: str, value: Any, types: tuple[Any, ...], rules: Mapping[str, Any]) -> None:
    accepted = (*types, int) if float in types else types
    if not isinstance(value, accepted) or (isinstance(value, bool) and bool not in types):
        raise InputError(f"{name} must be of type {types[0].__name__}, not {value!r}.")
    if value is None:
        return
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{name} must be finite, not {value}.")
    for item in value if isinstance(value, list) else [value]:
        if "choices" in rules and item not in rules["choices"]:
            raise unknown(name, item, rules["choices"])
    if "least" in rules and value < rules["least"]:
        raise InputError(f"{name} must be at least {rules['least']}, not {value}.")
    if "above" in rules and value <= rules["above"]:
        raise InputError(f"{name} must be above {rules['above']}, not {value}.")
    if "most" in rules and value > rules["most"]:
        raise InputError(f"{name} must be at most {rules['most']}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    model: str = option(MISSING, "Hub name or folder of the model.")
    revision: str | None = option(None, "Branch, tag or commit of a hub model.")
    ranks: int | None = option(None, "Start this many local ranks. Leave it out under torchrun.", least=1)
    tensor_parallel: int = option(
        1, "Split the weights over this many ranks; such groups form the ring.", least=1
    )
    device: str = option("auto", "auto is cuda where there is a GPU.", choices=("auto", "cuda", "cpu"))
    dtype: str = option("auto", "Type of weights and activations.", choices=("auto", *DTYPES))
    load_format: str = option(
        "auto", "dummy makes random weights from config.json alone.", choices=("auto", "safetensors", "dummy")
    )
    rope_parameters: dict | None = option(
        None, 'JSON merged into the checkpoint\'s RoPE values: {"rope_type": "yarn", "factor": 4}.'
    )
    max_model_len: int | None = option(
        None, "Most tokens of prompt and answer together. Default: the model's valid length.", least=1
    )
    allow_extrapolation: bool = option(False, "Run past the valid length, where models fail silently.")
    attention_backend: str = option("auto", "Force one attention kernel.", choices=("auto", *BACKENDS))
    chunk_size: int | None = option(
        None, "Tokens that each rank prefills in one step. Default: 8192 on CUDA, 2048 on CPU.", least=1
    )
    query_threshold: int | None = option(
        None,
        "Up to this many new tokens move queries instead of KV. Default: 1024 on CUDA, 256 on CPU.",
        least=0,
    )
    block_size: int | None = option(
        None, "Neighbouring tokens that always share a rank. Default: 64; 128 if sparse.", least=1
    )
    kv_cache_memory: str | int | None = option(
        None, "KV budget of each rank, like 40GiB. Default: what the GPU has free; half of free RAM on CPU."
    )
    kv_cache_dtype: str = option(
        "auto", "int8 is lossy, and nearly halves 16-bit KV.", choices=("auto", "int8")
    )
    kv_offload: bool = option(False, "Keep KV past the device's budget in host memory.")
    kv_offload_memory: str | int | None = option(
        None, "Host memory of each rank for --kv-offload. Default: the ranks share half of free RAM."
    )
    sparse: bool = option(False, "Lossy: long prompts skip the blocks of keys that matter least.")
    sparse_threshold: float | None = option(
        None,
        f"Higher is faster and less faithful; 0 keeps every block. Default: {SPARSE_THRESHOLD}.",
        least=0,
        most=1,
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV of earlier prompts that began the same way.")
    max_num_seqs: int = option(32, "Most sequences that run at once.", least=1)
    distributed_timeout_seconds: float = option(
        600.0, "How long a rank waits for another within a step before the ring ends.", above=0, most=1e8
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for size in (self.kv_cache_memory, self.kv_offload_memory):
            parse_size(size or 0)
        if self.kv_offload_memory is not None and not self.kv_offload:
            raise InputError("kv_offload_memory needs kv_offload.")
        if self.sparse_threshold is not None and not self.sparse:
            raise InputError("sparse_threshold needs sparse.")

    @property
    def sparsity(self) -> float | None:
        """The threshold in effect; None for exact attention."""
        if not self.sparse:
            return None
        return SPARSE_THRESHOLD if self.sparse_threshold is None else self.sparse_threshold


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
class ServeOptions(Options):
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "0 takes a free one.", least=0, most=65535)
    api_key: str | None = option(None, "Clients must send this key. Default: the variable RINGATTN_API_KEY.")
    allow_unauthenticated: bool = option(False, "Serve other hosts without a key.")
    served_model_name: str | None = option(None, "The name that clients use. Default: that of --model.")
    document_dir: str | None = option(None, "Save documents in this folder, and load them at start.")
    max_queue: int = option(128, "With this many requests waiting, others get 429.", least=1)
    max_body_size: str = option("32MiB", "Larger requests get 413.")
    heartbeat_seconds: float = option(10.0, "A stream gets a comment this often.", above=0)
    drain_seconds: int = option(25, "How long open requests may go on after SIGTERM.", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_size(self.max_body_size)
        if self.api_key is not None and not self.api_key.strip():
            raise InputError("api_key is empty.")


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
