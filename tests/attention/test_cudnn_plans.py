"""Which kernel gets the tiles of real plans on CUDA, and that start-up has planned for them."""

from collections import Counter
from random import Random

import numpy as np
import pytest
import torch

from ringattn.attention.backends import cuda
from ringattn.attention.chunking import Chunking
from ringattn.attention.layout import Layout
from ringattn.attention.plans import Mask, plan_rotation

Q = torch.empty(2**14, 3, 8, device="meta")[:, :1]  # with gaps, as the model's have
K = torch.empty(2**15, 2, 1, 8, device="meta")[:, 0]


def tiles_of(length, ranks):
    """How often each (queries, keys, causal) occurs in one layer of a prefill, on all ranks together."""
    chunking = Chunking(ranks, 64, 8192, 1024)
    prefill, tiles, start = chunking.prefill(length), Counter(), 0
    owners = np.array(chunking.deal(0, prefill, [0] * ranks))
    while start < length:
        new = range(start, start := chunking.next_stop(start, prefill))
        layout = Layout(new.stop, 64, ranks, owners[: chunking.blocks(new.stop)])
        queries = [layout.owned(rank, new) for rank in range(ranks)]
        for rank in range(ranks) if chunking.rotates(new, prefill) else ():
            for hop in plan_rotation(layout, queries, new, rank, None, 4 * 8192):
                tiles.update((len(t.queries), len(t.keys), t.mask is Mask.CAUSAL) for t in hop.tiles)
    return tiles


@pytest.mark.parametrize("ranks", range(1, 9))
def test_nearly_all_work_reaches_cudnn_at_any_length_and_needs_no_new_plan(ranks, monkeypatch):
    plans = []

    def cudnn(q, k, v, bias, wants_lse, dropout, causal, *_, scale):
        by_bucket = all(x.transpose(1, 2).is_contiguous() for x in (q, k, v))
        sizes = [(x.shape[2] - 1).bit_length() if by_bucket else x.shape[2] for x in (q, k)]
        plans.append((by_bucket, *sizes, causal))
        return q, q

    monkeypatch.setenv(cuda.PLAN_BY_BUCKET, "1")
    monkeypatch.setattr(torch, "_scaled_dot_product_cudnn_attention", cudnn)
    monkeypatch.setattr(cuda, "_torch_flash", lambda *_: None)
    kernel = cuda.cudnn()

    def on_cudnn(queries, keys, causal):
        return kernel.attend(Q[:queries], K[:keys], K[:keys], causal, 1.0) is not None

    assert all(on_cudnn(*shape) for shape in kernel.planned)
    at_start, random = set(plans), Random(ranks)
    lengths = [16_000, 17_300, 60_000, 130_000, *(max(2, ranks) * 8192 + more for more in (500, 1100))]
    for length in lengths + [random.randrange(16_000, 70_000) for _ in range(12)]:
        pairs = sum(
            count * (n * (n + 1) // 2 if causal else n * m)
            for (n, m, causal), count in tiles_of(length, ranks).items()
            if on_cudnn(n, m, causal)
        )
        assert pairs > 0.95 * length * (length + 1) / 2, length
    assert set(plans) == at_start and len(at_start) < 64
