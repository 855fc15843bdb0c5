"""Takes the device's own kernel over pages if it proves itself, and else the plain reference."""

import logging

import numpy as np
import torch
from torch import Tensor

from ringattn.attention.backends import paged
from ringattn.attention.backends.contract import tolerance
from ringattn.attention.backends.paged import PagedKernel
from ringattn.attention.work_list import Entries, Readers, WorkList, build_work_list
from ringattn.ops.encoding import Encoding
from ringattn.ops.transfer import upload

log = logging.getLogger(__name__)


def choose_paged_kernel(like: Tensor, encoding: Encoding, heads: int, dim: int) -> PagedKernel:
    """For pools with the device, type and strides of `like`: [pages, page size, 2, kv_heads, width]."""
    try:
        kernel = _load(like.device, encoding.dtype, heads, like.shape[3], dim)
        prove(kernel, like, encoding, heads, dim)
    except Exception as error:  # a compiler has many ways to fail
        log.warning("Decode attends in plain torch, which is slow. The device's own kernel failed: %s", error)
        return paged.plain()
    return kernel


def _load(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> PagedKernel:
    # Imported here, since each takes a while and a host may have only one of the two compilers.
    if device.type == "cuda":
        from ringattn.attention.backends import paged_triton

        cores = torch.cuda.get_device_properties(device).multi_processor_count
        return paged_triton.kernel(heads, kv_heads, dim, dtype, cores)
    from ringattn.attention.backends import cpu

    return cpu.paged_kernel(heads, kv_heads)


def prove(kernel: PagedKernel, like: Tensor, encoding: Encoding, heads: int, dim: int) -> None:
    """A decode and a short prompt that share a document, and a lone token, with and without a window."""
    page_size, kv_heads = like.shape[1], like.shape[3]
    shared = -(-300 // page_size)  # long enough to be split
    end = shared * page_size
    readers = Readers([range(end, end + 1), range(end, end + 19), range(1)], [0, shared, 0], page_size)
    own_blocks = [range(shared + 1), range(shared, (end + 18) // page_size + 1), range(1)]
    first_readers = np.repeat(range(3), [len(blocks) for blocks in own_blocks])
    entries = Entries(first_readers, np.concatenate(own_blocks), np.arange(len(first_readers))[::-1])

    generator = torch.Generator(like.device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=like.device).to(encoding.dtype)

    pool = like.new_empty_strided((len(first_readers), *like.shape[1:]), like.stride())
    pool.copy_(encoding.encode(random(len(pool) * page_size, 2, kv_heads, dim)).view(pool.shape))
    q = random(21, heads + 2 * kv_heads, dim)[:, :heads]  # with the strides that the model uses
    scale = 2 * dim**-0.5  # not the default, which a kernel might use in its place
    for window in (None, page_size + 3):
        work = build_work_list(readers, entries, window, kernel.split)
        on_device = WorkList(*upload(work, like.device))
        difference = kernel.attend(q, pool, on_device, window, scale) - paged.reference(
            q, pool, on_device, window, scale
        )
        error = float(difference.abs().max())
        if not error < tolerance(q.dtype):
            raise ArithmeticError(f"an error of {error:.2g} against the reference")
