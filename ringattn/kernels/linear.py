"""A linear layer in the form that the device multiplies fastest."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn.kernels.cpu import has_onednn

Linear = Callable[[Tensor], Tensor]


def make_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    if weight.is_cpu and has_onednn(weight.dtype):
        # Packed once here; F.linear would repack the weight on every call.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        product = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: product(x, packed, bias, "none", [], "")
    return lambda x: F.linear(x, weight, bias)
