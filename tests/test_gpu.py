"""The real CUDA kernels, and several ranks even on one GPU."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from ringattn import LLM
from ringattn.attention.backends import choice
from tests.helpers.pages import kernel_error
from tests.helpers.ranks import agreed
from tests.helpers.tiny import SMALL_STEPS, expected_greedy, expected_scores, make_model, random_tokens

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["flash3", "flash4", "cudnn", "flash2", "torch-flash", "efficient"])
def test_kernel_matches_the_reference(name):
    try:
        kernel = choice.LOADERS[name]()
    except ImportError:
        pytest.skip(f"{name} is not installed")
    choice.prove(kernel, torch.device("cuda", 0), torch.bfloat16, 32, 8, 128)


@pytest.mark.parametrize(
    ("dtype", "quantized"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, False)]
)
def test_the_paged_kernel_equals_attention(dtype, quantized):
    from ringattn.attention.backends import paged_triton

    kernel = partial(paged_triton.kernel, cores=100)
    for seed, window in enumerate((None, 70)):
        error = kernel_error(kernel, seed, 64, 4, 128, dtype, quantized, window, "cuda")
        assert error < (1e-4 if dtype == torch.float32 else 3e-2)


def run(folder, tokens, options, as_hosts):
    if as_hosts:  # lets NCCL accept ranks that share a GPU
        os.environ.update(NCCL_HOSTID=f"host{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")
    with LLM(folder, **{"kv_cache_memory": "64MiB"} | options | {"device": "cuda"}) as llm:
        return llm.score(tokens), llm.generate(tokens, max_tokens=8, ignore_eos=True).token_ids


@pytest.mark.parametrize(
    ("ranks", "as_hosts", "options"),
    [
        (1, False, {}),
        (3, False, {"kv_offload": True, "kv_cache_memory": "9KiB", "kv_offload_memory": "1MiB"}),
        (2, True, {}),
        (4, True, {"tensor_parallel": 2}),
    ],
)
def test_fp32_matches_transformers(tmp_path, ranks, as_hosts, options):
    folder = make_model(
        tmp_path, "qwen3", head_dim=16, use_sliding_window=True, sliding_window=9, max_window_layers=1
    )
    tokens = random_tokens(101)
    scores, answer = agreed(ranks, run, folder, tokens, SMALL_STEPS | options, as_hosts)
    assert scores == approx(expected_scores(folder, tokens), abs=1e-3)
    assert answer == expected_greedy(folder, tokens, 8)


def test_bf16_error_stays_near_that_of_transformers(llama):
    tokens = random_tokens(3000)
    scores, _ = agreed(2, run, llama, tokens, {"dtype": "bfloat16", "chunk_size": 512}, False)
    exact, peer = (
        torch.tensor(expected_scores(llama, tokens, dtype)) for dtype in (torch.float32, torch.bfloat16)
    )
    assert (torch.tensor(scores) - exact).abs().mean() <= 1.5 * (peer - exact).abs().mean()


@pytest.mark.parametrize("gradual", [False, True])
def test_flex_attention_matches_the_reference(gradual):
    device = torch.device("cuda", 0)
    attend = choice.choose_sparse_kernel(device, torch.bfloat16, 32, 8, 128, 128)
    choice.prove_sparse(attend, device, torch.bfloat16, 32, 8, 128, 128, gradual)
