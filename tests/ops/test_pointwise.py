"""The CPU's one-pass kernels, against the steps in torch that define them."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ringattn.attention.backends.contract import NO_KEYS
from ringattn.ops import pointwise, pointwise_numba

DTYPES = st.sampled_from(pointwise_numba.DTYPES)


@given(
    tokens=st.integers(0, 5), width=st.integers(1, 200), size=st.sampled_from([1e-4, 1, 1e4]), dtype=DTYPES
)
def test_add_norm(tokens, width, size, dtype):
    torch.manual_seed(width)
    (residual, update), weight = (
        (torch.randn(2, tokens, width) * size).to(dtype),
        torch.randn(width).to(dtype),
    )
    total, normed = pointwise_numba.add_norm(residual, update, weight, 1e-5)
    expected_total, expected = pointwise.add_norm(residual, update, weight, 1e-5)
    assert torch.equal(total, expected_total)
    torch.testing.assert_close(normed, expected)


@given(tokens=st.integers(1, 5), pairs=st.integers(2, 32), dtype=DTYPES)
def test_rotate(tokens, pairs, dtype):
    torch.manual_seed(pairs)
    qkv, angles = torch.randn(tokens, 5, 64).to(dtype), torch.rand(tokens, 1, pairs) * 9
    cos, sin = (
        torch.cat((angles.cos(),) * 2, -1).to(dtype),
        torch.cat((-angles.sin(), angles.sin()), -1).to(dtype),
    )
    expected = qkv.to(torch.float32, copy=True)
    pointwise.rotate(expected, cos.float(), sin.float(), 3)
    pointwise_numba.rotate(qkv, cos, sin, 3)
    torch.testing.assert_close(qkv, expected.to(dtype))


@given(ranks=st.integers(1, 4), tokens=st.integers(1, 5), spread=st.sampled_from([1, 300]), dtype=DTYPES)
def test_merge_ranks(ranks, tokens, spread, dtype):
    torch.manual_seed(tokens)
    partials = torch.randn(ranks, tokens, 3, 21)
    partials[..., -1] *= spread
    partials[0, 0, :, :-1], partials[0, 0, :, -1] = 0, NO_KEYS
    torch.testing.assert_close(
        pointwise_numba.merge_ranks(partials, dtype), pointwise.merge_ranks(partials, dtype)
    )


def test_what_is_not_finite_stays_so():
    x = torch.tensor([[torch.nan, 1], [torch.inf, 1]]).bfloat16()
    total, normed = pointwise_numba.add_norm(x, x, torch.ones(2).bfloat16(), 1e-5)
    assert not total[:, 0].isfinite().any() and normed[:, 0].isnan().all()
