"""A step in which KV rotates: each rank runs its share of one chunk, against every rank's pages."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ringattn.attention.backends.contract import SparseAttend
from ringattn.attention.plans import plan_rotation
from ringattn.attention.ring import Ring
from ringattn.attention.selector import Selector
from ringattn.engine.commands import Append, pages_from
from ringattn.engine.sizing import Sizing
from ringattn.engine.step_inputs import StepInputs, StepModel, output_rows, writes_of
from ringattn.kv_cache.pool import PageList
from ringattn.kv_cache.shard import Shard
from ringattn.ops.transfer import upload


class RotatingStep:
    """It is the decoder's `Attention`. Plans are made once, and serve every layer."""

    def __init__(
        self, append: Append, model: StepModel, ring: Ring, sizing: Sizing, sparse_kernel: SparseAttend | None
    ) -> None:
        """With `sparse_kernel`, the layers that have no window attend sparsely."""
        self._model, self._ring, self._arch = model, ring, sizing.local
        self._read = bool(append.sampled or append.targets)
        new, rank = append.positions, ring.transport.rank
        shard = Shard(pages_from(append.own_pages), new.stop, sizing.chunking.block_size, rank, sizing.ranks)
        queries = [shard.layout.owned(owner, new) for owner in range(sizing.ranks)]
        self.output_rows = output_rows([append], [queries[rank]])

        positions = np.array([position for run in queries[rank] for position in run], np.int64)
        tokens = np.array(append.tokens)[positions - new.start]
        rope_lengths = np.full(len(positions), append.rope_length)
        host = model.inputs(tokens, positions, rope_lengths, shard.slots(positions)[0], self.output_rows.rows)
        own_pages, *inputs = upload([shard.pages, *host.arrays], model.pool.device)
        self._pages, self._inputs = PageList(shard.pages, own_pages), StepInputs(*inputs)
        self._writes = writes_of(self._inputs, host.offloaded_writes)

        self.selector = None
        if sparse_kernel:
            self.selector = Selector(
                shard.layout,
                new,
                ring,
                sparse_kernel,
                self._arch.kv_heads,
                sizing.parcel,
                threshold=sizing.options.sparsity or 0,
                gradual=bool(append.targets),
            )
        self._plans = {
            window: plan_rotation(
                shard.layout, queries, new, rank, window, sizing.parcel, bool(window) or not self.selector
            )
            for window in set(self._arch.windows)
        }

    def run(self) -> Tensor:
        """The final hidden states at the output rows."""
        if len(self._inputs.tokens):
            return self._model.forward(self._inputs, self, self._read, split=False)
        # This rank has no share of the chunk, but still passes KV on.
        arch, pool = self._arch, self._model.pool
        nothing = torch.empty(0, arch.heads, arch.head_dim, dtype=pool.encoding.dtype, device=pool.device)
        for layer in range(arch.layers if self._read else arch.layers - 1):
            self.attend(layer, nothing)
        return nothing

    def store(self, layer: int, kv: Tensor) -> None:
        self._model.pool.store(layer, self._writes, kv)

    def attend(self, layer: int, q: Tensor) -> Tensor:
        window, scale = self._arch.windows[layer], self._arch.head_dim**-0.5
        fetch = partial(self._model.pool.gather, layer, self._pages)
        selection = self.selector.select(q, fetch, scale) if self.selector and not window else None
        return self._ring.attend(q, self._plans[window], fetch, scale, selection)
