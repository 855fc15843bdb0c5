"""How a row of KV is stored and sent: as it is, or in 8 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ringattn.ops.pointwise import Pointwise

SCALE_BYTES = 4


@dataclass(frozen=True)
class Encoding:
    """With `quantized`, each head of each key and value is `dim` int8 numbers, and then their fp32 scale."""

    dtype: torch.dtype  # of the model
    quantized: bool = False
    pointwise: Pointwise = Pointwise()  # noqa: RUF009

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.int8 if self.quantized else self.dtype

    def width(self, dim: int) -> int:
        return dim + SCALE_BYTES if self.quantized else dim

    def encode(self, kv: Tensor) -> Tensor:
        if not self.quantized:
            return kv
        numbers, scales = self.pointwise.quantize(kv)
        return torch.cat((numbers, scales.contiguous().view(torch.int8)), -1)

    def decode(self, stored: Tensor) -> Tensor:
        if not self.quantized:
            return stored
        numbers, scales = stored[..., :-SCALE_BYTES], stored[..., -SCALE_BYTES:].view(torch.float32)
        return self.pointwise.dequantize(numbers, scales, self.dtype)
