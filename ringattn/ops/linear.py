"""A linear layer in the form that the device multiplies fastest."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn.ops.dtypes import has_onednn

Linear = Callable[[Tensor], Tensor]


def make_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """`weight` may be a view. It is read in place, except by oneDNN, which keeps a packed copy."""
    if weight.is_cpu and has_onednn(weight.dtype):
        # Packed once here; F.linear would repack the weight on every call.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
        product = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: product(x, packed, bias, "none", [], "")
    return lambda x: F.linear(x, weight, bias)


def make_gated(weights: Tensor, biases: Tensor | None, swiglu: Callable[[Tensor, Tensor], Tensor]) -> Linear:
    """SwiGLU of the gate's and the up projection's products. `weights` are [2, outputs, inputs]."""
    gate, up = weights
    gate_bias, up_bias = (None, None) if biases is None else biases
    if weights.is_cpu and has_onednn(weights.dtype):
        gate, up = map(torch.ops.mkldnn._reorder_linear_weight, weights)
        product = torch.ops.mkldnn._linear_pointwise
        return lambda x: product.binary(
            x, product.default(x, gate, gate_bias, "swish", [], ""), up, up_bias, "mul"
        )
    return lambda x: swiglu(F.linear(x, gate, gate_bias), F.linear(x, up, up_bias))
