"""How much memory a rank needs, from the config alone. The engine admits requests by this arithmetic."""

import math
from dataclasses import dataclass

from ringattn.architecture import Architecture
from ringattn.layout import Chunking
from ringattn.model import tensor_shapes
from ringattn.settings import EngineOptions

LOGITS_AT_ONCE = 2**23  # elements

_DEFAULTS = {"cuda": (8192, 1024), "cpu": (2048, 256)}  # chunk_size and query_threshold


@dataclass(frozen=True)
class Sizing:
    arch: Architecture
    options: EngineOptions
    ranks: int
    device_type: str
    itemsize: int

    @property
    def chunking(self) -> Chunking:
        chunk_size, threshold = _DEFAULTS[self.device_type]
        chunk_size = self.options.chunk_size or chunk_size
        threshold = chunk_size if self.ranks == 1 else threshold  # alone, a short prompt is one step
        given = self.options.query_threshold
        return Chunking(
            self.ranks,
            self.options.block_size,
            chunk_size,
            min(threshold, chunk_size) if given is None else given,
        )

    @property
    def parcel(self) -> int:
        """Most tokens of KV in one transfer."""
        return 4 * self.chunking.chunk_tokens // self.ranks

    @property
    def weight_bytes(self) -> int:
        return sum(map(math.prod, tensor_shapes(self.arch).values())) * self.itemsize

    @property
    def kv_row_bytes(self) -> int:
        """One token's keys and values in one layer."""
        return 2 * self.arch.kv_heads * self.arch.head_dim * self.itemsize

    @property
    def kv_token_bytes(self) -> int:
        return self.arch.layers * self.kv_row_bytes

    def flops(self, new: range) -> int:
        """The work to add these positions and sample a token. Only the last needs the last layer's output."""
        arch = self.arch
        query = arch.heads * arch.head_dim
        projecting = 2 * arch.hidden_size * (query + 2 * arch.kv_heads * arch.head_dim)
        mixing = 2 * arch.hidden_size * (query + 3 * arch.intermediate_size)
        total = 2 * arch.hidden_size * arch.vocab_size + arch.layers * len(new) * projecting
        for layer, window in enumerate(arch.windows):
            run = new if layer < arch.layers - 1 else new[-1:]
            total += len(run) * mixing + 4 * query * (_pairs(run.stop, window) - _pairs(run.start, window))
        return total

    @property
    def workspace_bytes(self) -> int:
        """The most that a step holds beside weights and KV, however long the sequence."""
        arch, chunking = self.arch, self.chunking
        query = arch.heads * arch.head_dim
        carried = (4 * arch.hidden_size + 2 * query) * self.itemsize + self.kv_row_bytes
        mlp, attention = 4 * arch.intermediate_size * self.itemsize, 4 * query * 4
        chunk = chunking.chunk_tokens // self.ranks * (carried + max(mlp, attention))
        gathered = chunking.batch_tokens * (carried + max(mlp, attention + 2 * self.ranks * query * 4))
        buffers = 2 * self.parcel * self.kv_row_bytes if self.ranks > 1 else 0
        return max(chunk, gathered, 3 * 4 * LOGITS_AT_ONCE) + buffers


def _pairs(length: int, window: int | None) -> int:
    """Visible query-key pairs in a sequence."""
    growing = min(length, window or length)
    return growing * (growing + 1) // 2 + (length - growing) * growing
