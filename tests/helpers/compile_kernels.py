"""Has numba compile and cache its attention kernel for one type, with plain and with 8-bit KV."""

import sys

import torch

from tests.helpers.pages import kernel_error, numba_kernel

for quantized in (False, True):
    kernel_error(numba_kernel, 0, 5, 1, 64, getattr(torch, sys.argv[1]), quantized)
