"""The bare operation on real ranks, against attention with a full score matrix."""

from itertools import permutations

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from ringattn import InputError, ring_attention, shard, unshard
from tests.helpers.ranks import agreed, on_ranks


def error_against_sdpa(length, heads=4, kv_heads=2, dim=16, batch=2, causal=True, window=None, device="cpu"):
    torch.manual_seed(length)
    q, k, v = (torch.randn(batch, length, count, dim).to(device) for count in (heads, kv_heads, kv_heads))
    distance = torch.arange(length)[:, None] - torch.arange(length)
    mask = ((distance >= 0) & (distance < (window or length))).to(device) if causal else None
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, enable_gqa=True)
    out = unshard(ring_attention(shard(q), shard(k), shard(v), causal=causal, window=window))
    return float((out - expected.transpose(1, 2)).abs().max())


def worst_error(cases):
    return max(error_against_sdpa(**case) for case in cases)


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_equals_plain_attention(ranks):
    cases = [{"length": length} for length in (1, 2, 7, 64, 333)]
    cases += [{"length": 97, "window": window} for window in (1, 4, 50)]
    cases += [{"length": 50, "causal": False}, {"length": 50, "kv_heads": 1}]
    assert max(on_ranks(ranks, worst_error, cases)) < 1e-4


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_blocks_of_several_megabytes_do_not_deadlock(ranks):
    case = {"length": 64 * ranks, "heads": 64, "kv_heads": 64, "dim": 128, "batch": 1}  # 4 MiB a block
    assert max(on_ranks(ranks, worst_error, [case])) < 1e-4


def mistake_on_one_rank():
    x = shard(torch.zeros(1, 30, 2, 8))
    x = x[:, :5] if dist.get_rank() == 1 else x
    with pytest.raises(InputError) as caught:
        ring_attention(x, x, x)
    return str(caught.value)


def test_a_mistake_on_one_rank_is_raised_on_all():
    assert "did not come from ringattn.shard" in agreed(3, mistake_on_one_rank)


def test_works_without_a_process_group():
    assert error_against_sdpa(40) < 1e-4


@pytest.mark.parametrize(("batch", "kv_heads"), [(1, 2), (2, 1)])
def test_any_layout_in_memory_gives_the_same_dense_result(batch, kv_heads):
    tensors = [torch.randn(batch, 37, heads, 16) for heads in (4, kv_heads, kv_heads)]
    expected = ring_attention(*tensors)
    assert expected.transpose(0, 1).is_contiguous()
    for order in permutations(range(4)):
        q, k, v = (torch.empty_permuted(x.shape, order).copy_(x) for x in tensors)
        torch.testing.assert_close(ring_attention(q, k, v), expected)


def test_float64_works_and_an_empty_batch_is_refused():
    x = torch.randn(1, 37, 2, 16)
    wide = ring_attention(x.double(), x.double(), x.double(), window=9)
    torch.testing.assert_close(wide.float(), ring_attention(x, x, x, window=9))
    with pytest.raises(InputError, match="Only tokens may be 0"):
        ring_attention(x[:0], x[:0], x[:0])
