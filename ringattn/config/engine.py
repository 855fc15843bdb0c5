"""Options of the engine, which every command that loads a model takes."""

from dataclasses import MISSING, dataclass

from ringattn.config.options import Options, option, parse_size
from ringattn.errors import InputError

SPARSE_THRESHOLD = 0.02
DTYPES = ("bfloat16", "float16", "float32")
BACKENDS = ("flash3", "flash4", "cudnn", "flash2", "torch-flash", "efficient", "numba", "torch-cpu")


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
    attention_backend: str = option(
        "auto", "Force one attention kernel for prefill.", choices=("auto", *BACKENDS)
    )
    chunk_size: int | None = option(
        None, "Tokens that each rank prefills in one step. Default: 8192 on CUDA, 2048 on CPU.", least=1
    )
    query_threshold: int | None = option(
        None,
        "Up to this many new tokens move queries instead of KV. Default: 1024 on CUDA, 256 on CPU.",
        least=0,
    )
    block_size: int | None = option(
        None, "Tokens of a page of KV, which always share a rank. Default: 64; 128 if sparse.", least=1
    )
    kv_cache_memory: str | int | None = option(
        None,
        "Size of each rank's KV pool, like 40GiB. Default: what the GPU has free; half of free RAM on CPU.",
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
    num_speculative_tokens: int = option(
        7, "Most tokens that a step guesses from the prompt and checks. 0 is off.", least=0, most=31
    )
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
