"""Takes the best attention kernel that is present and proves itself against the reference."""

import logging
from functools import cache

import torch

from ringattn.errors import InputError
from ringattn.kernels import cpu, cuda
from ringattn.kernels.contract import Kernel, reference

log = logging.getLogger(__name__)

LOADERS = {
    "flash3": cuda.flash3,
    "flash4": cuda.flash4,
    "cudnn": cuda.cudnn,
    "flash2": cuda.flash2,
    "torch-flash": cuda.torch_flash,
    "efficient": cuda.efficient,
    "onednn": cpu.onednn,
    "torch-cpu": cpu.torch_cpu,
}


def candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Kernels for this device and type, fastest first."""
    if device.type == "cpu":
        return ["onednn", "torch-cpu"] if cpu.has_onednn(dtype) else ["torch-cpu"]
    if dtype == torch.float32:
        return ["efficient"]
    return ["flash3", "flash4", "cudnn", "flash2", "torch-flash", "efficient"]


@cache
def choose_kernel(
    wanted: str, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int
) -> Kernel:
    names = candidates(device, dtype)
    if wanted != "auto" and wanted not in names:
        raise InputError(
            f"attention_backend {wanted} does not run {dtype} on {device.type}; {', '.join(names)} can."
        )
    failures = []
    for name in names if wanted == "auto" else [wanted]:
        try:
            kernel = LOADERS[name]()
            prove(kernel, device, dtype, heads, kv_heads, dim)
            return kernel
        except ImportError:
            failures.append(f"{name} is not installed")
        except Exception as error:  # each library has its own way to reject a card, a type or a shape
            failures.append(f"{name} failed its check: {error}")
            log.warning("Attention kernel %s", failures[-1])
    raise InputError(f"No attention kernel works here: {'; '.join(failures)}.")


def prove(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int
) -> None:
    """Compare decode, a rectangle and a causal square with the reference.

    Planned shapes are run too, with the strides that the model uses, so no request waits for a plan.
    """
    shapes = [(1, 521, False), (259, 67, False), (131, 131, True)]
    shapes += [(count, keys, False) for count in kernel.planned_queries for keys in kernel.planned_keys]
    shapes += [(count, count, True) for count in kernel.planned_queries]
    generator = torch.Generator(device).manual_seed(0)
    tolerance = 1e-3 if dtype == torch.float32 else 5e-2
    for count, keys, causal in shapes:
        q = torch.randn(count, heads + 2 * kv_heads, dim, generator=generator, device=device).to(dtype)[
            :, :heads
        ]
        k, v = torch.randn(keys, 2, kv_heads, dim, generator=generator, device=device).to(dtype).unbind(1)
        scale = 2 * dim**-0.5  # not the default, which a kernel might use in its place
        results = kernel.attend(q, k, v, causal, scale)
        for result, expected in zip(results, reference(q[-16:], k, v, causal, scale), strict=True):
            if result.shape != (count, *expected.shape[1:]):
                raise ArithmeticError(f"a result of shape {list(result.shape)} for {count} queries")
            error = float((result[-16:] - expected).abs().max())
            if not error < tolerance:
                raise ArithmeticError(f"an error of {error:.2g} for {count} queries and {keys} keys")
