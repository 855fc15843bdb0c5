"""A linear layer in the form that the device multiplies fastest."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn.ops.dtypes import has_onednn

Linear = Callable[[Tensor], Tensor]


def make_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    if weight.is_cpu and has_onednn(weight.dtype):
        # Packed once here; F.linear would repack the weight on every call.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        product = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: product(x, packed, bias, "none", [], "")
    return lambda x: F.linear(x, weight, bias)


def make_gated(weight: Tensor, bias: Tensor | None, swiglu: Linear) -> Linear:
    """SwiGLU of the gate's and the up projection's products, whose rows `weight` stacks."""
    if weight.is_cpu and has_onednn(weight.dtype):
        gate, up = map(torch.ops.mkldnn._reorder_linear_weight, weight.chunk(2))
        gate_bias, up_bias = (None, None) if bias is None else bias.chunk(2)
        product = torch.ops.mkldnn._linear_pointwise
        return lambda x: product.binary(
            x, product.default(x, gate, gate_bias, "swish", [], ""), up, up_bias, "mul"
        )
    return lambda x: swiglu(F.linear(x, weight, bias))
