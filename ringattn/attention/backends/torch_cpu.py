"""torch's fused attention on CPU, for what the numba kernel cannot run."""

import torch
from torch import Tensor

from ringattn.attention.backends.contract import Kernel, heads_first


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        heads_first(q), heads_first(k), heads_first(v), 0.0, causal, scale=scale
    )
    return out[0].transpose(0, 1), lse[0].T.float()


def kernel() -> Kernel:
    return Kernel("torch-cpu", _attend)
