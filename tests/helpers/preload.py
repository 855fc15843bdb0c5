"""What the process that forks the ranks loads once, so that each rank need not. It starts no threads."""

import hypothesis  # noqa: F401
import pytest  # noqa: F401
import torch
from transformers import AutoConfig, AutoTokenizer  # noqa: F401

import ringattn.attention.backends.cpu
import ringattn.llm  # noqa: F401
from ringattn.ops.pointwise_numba import add_norm

add_norm(torch.ones(1, 1), torch.ones(1, 1), torch.ones(1), 1e-5)  # numba sets itself up at the first call
