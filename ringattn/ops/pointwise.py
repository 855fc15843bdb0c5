"""The steps between matrix products, in torch. On CUDA each is compiled into one kernel."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)

_USUAL_TOKENS = 8192  # the compiler sizes its blocks for this many, and not for the first call's few
_MOST_VARIANTS = 128  # of a compiled step. Each width has two, and a process may hold several models


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def add_norm(residual: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    residual = residual + update
    return residual, norm(residual, weight, eps)


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> None:
    """Apply RoPE in place to the first `heads` heads of [tokens, all heads, dim]."""
    turning = qkv[:, :heads, : cos.shape[-1]]
    turning.copy_(torch.addcmul(turning * cos, turning.roll(cos.shape[-1] // 2, -1), sin))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def merge(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
    """Fold a block's result into the running fp32 `out` and `lse`, which may still be 0 and -inf."""
    total = torch.logaddexp(lse, block_lse)
    out.lerp_(block_out.float(), (block_lse - total).exp().unsqueeze(-1))
    lse.copy_(total)


def merge_ranks(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """[ranks, tokens, heads, dim + 1], each output followed by its lse, into [tokens, heads, dim].

    A rank that saw no key gives 0, and an lse so low that it has no weight.
    """
    return (partials[..., :-1] * partials[..., -1:].softmax(0)).sum(0).to(dtype)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 numbers, and an fp32 scale for each row of them."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-20) / 127
    return (x / scales).round().to(torch.int8), scales


def dequantize(numbers: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (numbers * scales).to(dtype)


@dataclass(frozen=True)
class Pointwise:
    norm: Callable[..., Tensor] = norm
    add_norm: Callable[..., tuple[Tensor, Tensor]] = add_norm
    rotate: Callable[..., None] = rotate
    swiglu: Callable[..., Tensor] = swiglu
    merge: Callable[..., None] = merge
    merge_ranks: Callable[..., Tensor] = merge_ranks
    quantize: Callable[..., tuple[Tensor, Tensor]] = quantize
    dequantize: Callable[..., Tensor] = dequantize


def compile_pointwise(**settings: Any) -> Pointwise:
    def compiled(step: Callable[..., Any]) -> Callable[..., Any]:
        function, token_dim = torch.compile(step, dynamic=False, **settings), 1 if step is merge_ranks else 0

        @torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)
        def call(*arguments: Any) -> Any:
            return function(*(_any_length(x, token_dim) if isinstance(x, Tensor) else x for x in arguments))

        return call

    return Pointwise(*map(compiled, vars(Pointwise()).values()))


def _any_length(x: Tensor, token_dim: int) -> Tensor:
    """A new number of tokens must not compile again. The other sizes stay fixed, for vector loads."""
    x = x.detach()  # or the compiler would also depend on the shape of what it is a view of
    if x.ndim > 1 and x.shape[token_dim] > 1:  # not a weight, and one token has kernels of its own
        torch._dynamo.mark_dynamic(x, token_dim, hint_override=_USUAL_TOKENS)
    return x


@cache
def pointwise_for(device: torch.device, dtype: torch.dtype) -> Pointwise:
    """The device's fused steps, if a trial shows that they work."""
    try:
        fused = _fused(device, dtype)
        residual, update = torch.linspace(-3, 3, 2 * 5 * 16, device=device).view(2, 5, 16).to(dtype)
        trial = residual, update, update[0], 1e-5
        error = float((fused.add_norm(*trial)[1] - add_norm(*trial)[1]).abs().max())
        if not error < 0.1:
            raise ArithmeticError(f"an error of {error:.2g}")
    except Exception as error:  # Triton needs a C compiler, and numba a folder for its cache
        log.warning("Norm, RoPE, SwiGLU and merge run unfused, because their compiler failed: %s", error)
        return Pointwise()
    return fused


def _fused(device: torch.device, dtype: torch.dtype) -> Pointwise:
    if device.type == "cuda":
        # The one warns of a softmax over few ranks, and the other would tune on the first call's few tokens.
        return compile_pointwise(options={"online_softmax": False, "triton.autotune_pointwise": False})
    from ringattn.ops import pointwise_numba  # here, since a GPU's host need not have numba

    if dtype not in pointwise_numba.DTYPES:
        return Pointwise()
    return Pointwise(
        add_norm=pointwise_numba.add_norm,
        rotate=pointwise_numba.rotate,
        merge_ranks=pointwise_numba.merge_ranks,
    )
