"""Takes the best dense or sparse kernel that is present and proves itself against the reference."""

import logging
import warnings
from functools import cache

import torch
from torch import Tensor

from ringattn.attention.backends import cuda, torch_cpu
from ringattn.attention.backends.contract import OWN_BLOCK, Blocks, Kernel, SparseAttend, reference, tolerance
from ringattn.errors import InputError

log = logging.getLogger(__name__)


def _numba() -> Kernel:
    from ringattn.attention.backends import cpu  # here, since a GPU's host need not have numba

    return Kernel("numba", cpu.dense)


LOADERS = {
    "flash3": cuda.flash3,
    "flash4": cuda.flash4,
    "cudnn": cuda.cudnn,
    "flash2": cuda.flash2,
    "torch-flash": cuda.torch_flash,
    "efficient": cuda.efficient,
    "numba": _numba,
    "torch-cpu": torch_cpu.kernel,
}


def candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Kernels for this device and type, fastest first."""
    if device.type == "cpu":
        return ["torch-cpu"] if dtype == torch.float64 else ["numba", "torch-cpu"]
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
            with warnings.catch_warnings():  # torch tells, once, of the setting that `cuda.cudnn` makes
                warnings.filterwarnings("ignore", cuda.PLAN_BY_BUCKET)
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

    Planned shapes are run too, so that no request waits for a plan.
    """
    shapes = [(1, 521, False), (259, 67, False), (131, 131, True), *kernel.planned]
    generator = torch.Generator(device).manual_seed(0)
    for count, keys, causal in shapes:
        q, k, v = _operands(count, keys, heads, kv_heads, dim, dtype, generator)
        scale = 2 * dim**-0.5  # not the default, which a kernel might use in its place
        _compare(kernel.attend(q, k, v, causal, scale), reference(q[-16:], k, v, causal, scale), q, k)


@cache
def choose_sparse_kernel(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int, size: int
) -> SparseAttend:
    if device.type == "cpu":
        return _sparse_on_cpu(dtype, heads, kv_heads, dim, size)
    if size not in (16, 32, 64, 128, 256):
        raise InputError(f"On CUDA, sparse needs a block_size of 16, 32, 64, 128 or 256, not {size}.")
    try:
        from ringattn.attention.backends import flex

        attend = flex.load()
        prove_sparse(attend, device, dtype, heads, kv_heads, dim, size)
    except Exception as error:  # the compiler has many ways to fail
        raise InputError(f"sparse needs compiled FlexAttention, which failed its check: {error}") from None
    return attend


def _sparse_on_cpu(dtype: torch.dtype, heads: int, kv_heads: int, dim: int, size: int) -> SparseAttend:
    try:
        from ringattn.attention.backends import cpu

        prove_sparse(cpu.sparse, torch.device("cpu"), dtype, heads, kv_heads, dim, min(size, 16))
    except Exception as error:  # a compiler has many ways to fail
        log.warning("Sparse prefill attends in plain torch, which is slow. numba's kernel failed: %s", error)
        return lambda q, k, v, scale, blocks: reference(q, k, v, False, scale, blocks)
    return cpu.sparse


def prove_sparse(
    attend: SparseAttend,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    dim: int,
    size: int,
    gradual: bool = False,
) -> None:
    """Each kind of tile at two sizes, which also has the compiler make its kernels for any size."""
    generator = torch.Generator(device).manual_seed(0)
    for rows, columns, outliers in ((3, 5, 0), (4, 2, 0), (3, 70, 2), (4, 90, 2)):
        q, k, v = _operands(rows * size, columns * (outliers or size), heads, kv_heads, dim, dtype, generator)
        since = torch.randint(-size, 2 * size, (kv_heads, rows, columns), generator=generator, device=device)
        since = since.clamp(0, size) if gradual else torch.where(since > 0, size, 0)
        if not outliers:
            since[:, 1, 1], since[:, 1, 2:] = OWN_BLOCK, size
        scale, blocks = 2 * dim**-0.5, Blocks(since, size, gradual, outliers)
        _compare(attend(q, k, v, scale, blocks), reference(q, k, v, False, scale, blocks), q, k)


def _operands(
    count: int, keys: int, heads: int, kv_heads: int, dim: int, dtype: torch.dtype, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """With the strides that the model uses."""
    qkv, kv = (
        torch.randn(shape, generator=generator, device=generator.device).to(dtype)
        for shape in ((count, heads + 2 * kv_heads, dim), (keys, 2, kv_heads, dim))
    )
    return qkv[:, :heads], kv[:, 0], kv[:, 1]


def _compare(results: tuple[Tensor, Tensor], last_rows: tuple[Tensor, Tensor], q: Tensor, k: Tensor) -> None:
    for result, expected in zip(results, last_rows, strict=True):
        if result.shape != (len(q), *expected.shape[1:]):
            raise ArithmeticError(f"a result of shape {list(result.shape)} for {len(q)} queries")
        error = float((result[-len(expected) :] - expected).abs().max())
        if not error < tolerance(q.dtype):
            raise ArithmeticError(f"an error of {error:.2g} for {len(q)} queries and {len(k)} keys")
