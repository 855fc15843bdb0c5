"""Memory and work, from the config alone. The engine and `plan` share this arithmetic."""

import math
from dataclasses import dataclass
from functools import cached_property

from ringattn.attention.layout import Chunking
from ringattn.attention.sparse import SCORES_AT_ONCE, outliers_in
from ringattn.config.architecture import Architecture
from ringattn.config.engine import EngineOptions
from ringattn.errors import InputError
from ringattn.models.weights import tensor_shapes
from ringattn.ops.encoding import SCALE_BYTES

LOGITS_AT_ONCE = 2**23  # elements
RUNTIME_BYTES = {
    "cuda": 2 * 2**30,
    "cpu": 300 * 2**20,
}  # an allowance for torch, and CUDA's context or Python

_DEFAULTS = {"cuda": (8192, 1024), "cpu": (2048, 256)}  # chunk_size and query_threshold
_CPU_SLACK = 80 * 2**20  # freed blocks that the C allocator keeps, and kernels that oneDNN compiles
_USABLE = 0.95  # of free memory; allocators waste some


def tensor_parallel_choices(arch: Architecture) -> list[int]:
    return [ways for ways in range(1, arch.kv_heads + 1) if arch.kv_heads % ways == 0]


def check_mesh(arch: Architecture, ways: int, ranks: int, ranks_on_host: int) -> None:
    if ways not in (choices := tensor_parallel_choices(arch)):
        raise InputError(
            f"tensor_parallel {ways} does not divide the model's {arch.kv_heads} KV heads. "
            f"These would: {', '.join(map(str, choices))}."
        )
    if ranks % ways or ranks_on_host % ways:
        raise InputError(
            f"tensor_parallel {ways} must divide the ranks ({ranks}), and each host's ({ranks_on_host})."
        )


@dataclass(frozen=True)
class Sizing:
    arch: Architecture
    options: EngineOptions
    ranks: int  # of the ring, each of which is a tensor group
    device_type: str
    itemsize: int

    @cached_property
    def local(self) -> Architecture:
        return self.arch.sliced(self.options.tensor_parallel)

    @cached_property
    def chunking(self) -> Chunking:
        chunk_size, threshold = _DEFAULTS[self.device_type]
        chunk_size = self.options.chunk_size or chunk_size
        threshold = chunk_size if self.ranks == 1 else threshold  # alone, a short prompt is one step
        given = self.options.query_threshold
        return Chunking(
            self.ranks,
            self.options.block_size or (128 if self.options.sparse else 64),
            chunk_size,
            min(threshold, chunk_size) if given is None else given,
            self.options.sparse,
        )

    @property
    def quantized(self) -> bool:
        return self.options.kv_cache_dtype == "int8"

    @property
    def parcel(self) -> int:
        """Most tokens of KV in one transfer."""
        return 4 * self.chunking.chunk_tokens // self.ranks

    @property
    def tokens_per_read(self) -> int:
        """Most tokens of a rank's own KV in one kernel call."""
        if self.quantized or self.options.kv_offload:  # each read is a copy
            return self.parcel
        if self.device_type == "cpu":  # that kernel holds rows of scores, and may copy the values
            return max(1, min(2**14, 2**24 // self.kv_row_bytes))
        return 2**31 // self.kv_row_bytes  # within 32-bit indices

    @property
    def weight_bytes(self) -> int:
        """A rank's. On CPU, a tied head is a second, repacked copy."""
        arch = self.local
        copy = arch.vocab_size * arch.hidden_size * (arch.tied_embeddings and self.device_type == "cpu")
        return (sum(map(math.prod, tensor_shapes(arch).values())) + copy) * self.itemsize

    @property
    def kv_row_bytes(self) -> int:
        """One token's keys and values in one layer, on one rank."""
        dim = self.arch.head_dim
        return 2 * self.local.kv_heads * (dim + SCALE_BYTES if self.quantized else dim * self.itemsize)

    @property
    def kv_token_bytes(self) -> int:
        return self.arch.layers * self.kv_row_bytes

    @property
    def workspace_bytes(self) -> int:
        """The most that a step holds beside weights and KV."""
        arch, chunking = self.local, self.chunking
        query, kv = arch.heads * arch.head_dim, 2 * arch.kv_heads * arch.head_dim
        carried = (4 * arch.hidden_size + 2 * query + kv) * self.itemsize
        mlp, attention = 4 * arch.intermediate_size * self.itemsize, 4 * query * 4
        chunk_tokens = chunking.chunk_tokens // self.ranks
        chunk = chunk_tokens * (carried + max(mlp, attention))
        gathered = chunking.batch_tokens * (carried + max(mlp, attention + 2 * self.ranks * query * 4))
        logits = 3 * 4 * min(LOGITS_AT_ONCE, max(chunk_tokens, chunking.batch_tokens) * self.arch.vocab_size)
        on_cpu = self.device_type == "cpu"  # there, a parcel is also copied before it is sent
        buffers = self.kv_row_bytes * ((2 + on_cpu) * (self.ranks > 1) + 2 * self.options.kv_offload)
        decoded = kv * (4 + self.itemsize) * self.quantized
        if self.options.sparse:  # the one part that grows: summaries of one layer, twice, and their scores
            blocks = (self.options.max_model_len or arch.rope.valid_length) // chunking.block_size
            chunk += (
                2 * blocks * (1 + outliers_in(chunking.block_size)) * kv * self.itemsize + 8 * SCORES_AT_ONCE
            )
        return max(chunk, gathered, logits) + self.parcel * (buffers + decoded) + _CPU_SLACK * on_cpu

    def kv_budget(self, free_bytes: int) -> int:
        """Bytes for KV, out of what is free once the weights are loaded."""
        return max(0, int(_USABLE * free_bytes) - self.workspace_bytes)

    def flops(self, new: range) -> int:
        """All ranks' work to add these positions and sample. Only the last needs the last layer's output."""
        arch = self.arch
        query = arch.heads * arch.head_dim
        projecting = 2 * arch.hidden_size * (query + 2 * arch.kv_heads * arch.head_dim)
        mixing = 2 * arch.hidden_size * (query + 3 * arch.intermediate_size)
        total = 2 * arch.hidden_size * arch.vocab_size + arch.layers * len(new) * projecting
        for layer, window in enumerate(arch.windows):
            run = new if layer < arch.layers - 1 else new[-1:]
            total += len(run) * mixing + 4 * query * (_pairs(run.stop, window) - _pairs(run.start, window))
        return total


def _pairs(length: int, window: int | None) -> int:
    """Visible query-key pairs in a sequence."""
    growing = min(length, window or length)
    return growing * (growing + 1) // 2 + (length - growing) * growing
