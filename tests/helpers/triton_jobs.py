"""Runs the Triton kernels without a GPU, and prints what it found as JSON."""

import json
import sys
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ringattn.attention.backends import paged_triton
from ringattn.attention.backends.paged_choice import prove
from ringattn.kv_cache.pool import PageShape, empty_pages
from ringattn.ops.encoding import Encoding
from tests.helpers.pages import kernel_error

POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int8: "*i8"}


def interpret():
    """Each case's error, as a share of what its type allows. The interpreter's bf16 is wrong."""
    errors = {}
    for seed, case in enumerate(
        [
            (64, 4, 128, torch.float16, False, None),
            (64, 3, 64, torch.float32, False, 100),
            (128, 7, 80, torch.float32, True, None),
            (5, 1, 16, torch.float32, False, 1),
            (16, 8, 64, torch.float16, True, 37),
            (1, 2, 8, torch.float32, False, None),
        ]
    ):
        dtype = case[3]
        error = kernel_error(partial(paged_triton.kernel, cores=4), seed, *case)
        errors[str(case)] = error / (1e-4 if dtype == torch.float32 else 5e-3)
    encoding = Encoding(torch.float16)
    like = empty_pages(2, PageShape(1, 64, range(2), 64), encoding, torch.device("cpu"))
    prove(paged_triton.kernel(8, 2, 64, torch.float16, cores=4), like, encoding, 8, 64)
    return errors


def compile_for(capability):
    """The bytes of shared memory that each shape needs."""

    def shared_bytes(function, types, constants, options):
        signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind[0] == "*"}
        source = ASTSource(function, signature, constants, aligned)
        return triton.compile(source, GPUTarget("cuda", int(capability), 32), options).metadata.shared

    merging = {"HEADS": 32, "DIM": 128, "BLOCK_D": 128}
    types = ["*fp32", "*fp32", "*i32", "*i32", "*fp32"]
    needs = {"merge": shared_bytes(paged_triton.merge_partials, types, merging, {})}
    for dim, dtype, quantized in [
        (128, torch.bfloat16, False),
        (128, torch.bfloat16, True),
        (256, torch.float16, False),
        (128, torch.float32, False),
    ]:
        encoding, device = Encoding(dtype, quantized), torch.device("meta")
        pool = empty_pages(2, PageShape(1, 64, range(8), dim), encoding, device)
        constants = paged_triton.constants(torch.empty(2, 48, dim, dtype=dtype, device=device)[:, :32], pool)
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
        types = [POINTERS[dtype], POINTERS[pool.dtype], *["*i32"] * 4, "*fp32", "*fp32", "i32", "fp32"]
        needs[f"{dim} {dtype} {pool.dtype}"] = shared_bytes(
            paged_triton.attend_items, types, constants, options
        )
    return needs


if __name__ == "__main__":
    print(json.dumps({"interpret": interpret, "compile": compile_for}[sys.argv[1]](*sys.argv[2:])))
