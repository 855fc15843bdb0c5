"""Memory and work, from the config alone. The engine and `plan` share this arithmetic."""

import math
from dataclasses import dataclass
from functools import cached_property

from ringattn.attention.chunking import Chunking
from ringattn.attention.sparse import SCORES_AT_ONCE, outliers_in
from ringattn.config.architecture import Architecture
from ringattn.config.engine import EngineOptions
from ringattn.engine.prompt_lookup import Drafting
from ringattn.errors import InputError
from ringattn.models.weights import tensor_shapes
from ringattn.ops.encoding import SCALE_BYTES

LOGITS_AT_ONCE = 2**23  # elements
# An allowance for torch, and for CUDA's context or for Python and numba.
RUNTIME_BYTES = {"cuda": 2 * 2**30, "cpu": 690 * 2**20}

_DEFAULTS = {"cuda": (8192, 1024), "cpu": (2048, 256)}  # chunk_size and query_threshold
_CHEAP_TOKENS = {"cuda": 32, "cpu": 8}  # a step of so many takes little longer than a step of one
_CPU_SLACK = 80 * 2**20  # freed blocks that the C allocator keeps, and kernels that oneDNN compiles
_MOST_GRAPH_TOKENS = 256
_SPLIT_PARTIALS = 64  # about as many a row, when one document is split over a GPU's cores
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
        given = self.options.query_threshold
        return Chunking(
            self.ranks,
            self.options.block_size or (128 if self.options.sparse else 64),
            chunk_size,
            min(threshold, chunk_size) if given is None else given,
            self.options.sparse,
        )

    @property
    def drafting(self) -> Drafting:
        tokens = self.options.num_speculative_tokens
        return Drafting(tokens, max(1 + tokens, _CHEAP_TOKENS[self.device_type]))

    @property
    def quantized(self) -> bool:
        return self.options.kv_cache_dtype == "int8"

    @property
    def parcel(self) -> int:
        """Most tokens of KV in one transfer."""
        return 4 * self.chunking.chunk_tokens // self.ranks

    @property
    def graph_tokens(self) -> int:
        """Most tokens of a step that a CUDA graph runs."""
        sequences, drafting = self.options.max_num_seqs, self.drafting
        with_drafts = min(sequences * (1 + drafting.tokens), drafting.step_tokens)
        return min(max(sequences, with_drafts), _MOST_GRAPH_TOKENS)

    @property
    def weight_bytes(self) -> int:
        """A rank's."""
        arch = self.local
        elements, head = sum(map(math.prod, tensor_shapes(arch).values())), arch.vocab_size * arch.hidden_size
        # A CPU multiplies by packed copies: of a tied head, and of the part that this rank takes in decode.
        if self.device_type == "cpu" and arch.tied_embeddings:
            elements += head
        if self.device_type == "cpu" and self.ranks > 1:
            elements += (head + arch.layers * 3 * arch.hidden_size * arch.intermediate_size) // self.ranks
        return elements * self.itemsize

    @property
    def kv_row_bytes(self) -> int:
        """One token's keys and values in one layer, on one rank."""
        dim = self.arch.head_dim
        return 2 * self.local.kv_heads * (dim + SCALE_BYTES if self.quantized else dim * self.itemsize)

    @property
    def kv_token_bytes(self) -> int:
        return self.arch.layers * self.kv_row_bytes

    @property
    def page_bytes(self) -> int:
        return self.chunking.block_size * self.kv_token_bytes

    @property
    def workspace_bytes(self) -> int:
        """The most that a rank holds beside its weights and the pages that it may fill."""
        chunk_tokens = self.chunking.chunk_tokens // self.ranks
        batch_tokens = self.chunking.batch_tokens + self.options.max_num_seqs
        rotating = self._activation_bytes(chunk_tokens, partials=0) + self._sparse_bytes
        # A partial for each level of a shared prefix, and each rank's once gathered and once weighted.
        moving = self._activation_bytes(batch_tokens, partials=4 + 2 * self.ranks)
        logits = 3 * 4 * min(LOGITS_AT_ONCE, max(chunk_tokens, batch_tokens) * self.arch.vocab_size)
        fixed = _CPU_SLACK if self.device_type == "cpu" else self._graph_bytes
        spare_page = self.page_bytes
        return max(rotating, moving, logits) + self._parcel_bytes + spare_page + fixed

    def _activation_bytes(self, tokens: int, partials: int) -> int:
        arch = self.local
        query, kv = arch.heads * arch.head_dim, 2 * arch.kv_heads * arch.head_dim
        carried = (4 * arch.hidden_size + 2 * query + kv) * self.itemsize
        mlp, attention = 4 * arch.intermediate_size * self.itemsize, (4 + partials) * query * 4
        return tokens * (carried + max(mlp, attention))

    @property
    def _parcel_bytes(self) -> int:
        """Two parcels are gathered from pages, two more travel round a ring, and two come from the host."""
        parcels = 2 + (2 if self.ranks > 1 else 0) + (2 if self.options.kv_offload else 0)
        decoded = 2 * self.local.kv_heads * self.arch.head_dim * (4 + self.itemsize) if self.quantized else 0
        return self.parcel * (parcels * self.kv_row_bytes + decoded)

    @property
    def _sparse_bytes(self) -> int:
        """The one part that grows: summaries of one layer, twice, and their scores."""
        if not self.options.sparse:
            return 0
        size = self.chunking.block_size
        blocks = (self.options.max_model_len or self.arch.rope.valid_length) // size
        summary = (1 + outliers_in(size)) * 2 * self.local.kv_heads * self.arch.head_dim * self.itemsize
        return 2 * blocks * summary + 8 * SCORES_AT_ONCE

    @property
    def _graph_bytes(self) -> int:
        """CUDA graphs keep their memory to themselves. Each has its logits, and they share the rest."""
        tokens = self.graph_tokens
        return (
            self._activation_bytes(tokens, partials=tokens // 2 + _SPLIT_PARTIALS)
            + 3 * tokens * self.arch.vocab_size * 4
        )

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
