"""The kernels over pages, against torch's attention over each sequence alone."""

import json
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite.binding import get_host_cpu_features

from ringattn import LLM
from ringattn.attention.backends import cpu, paged
from tests.helpers.engines import open_engine
from tests.helpers.pages import kernel_error, numba_kernel
from tests.helpers.processes import ENVIRONMENT, ROOT
from tests.helpers.tiny import SMALL_STEPS, expected_greedy, make_model, random_tokens

# Head size, type, and whether KV is 8-bit. numba compiles for each, so there are few.
KINDS = [
    (16, torch.float32, False),
    (48, torch.float32, False),
    (64, torch.bfloat16, False),
    (16, torch.float16, False),
    (64, torch.bfloat16, True),
    (16, torch.float32, True),
]
SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448}  # bytes a block may have, by compute capability


@pytest.mark.parametrize("make_kernel", [numba_kernel, lambda *_: paged.plain()], ids=["numba", "torch"])
@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    page_size=st.sampled_from([1, 5, 64]),
    group=st.sampled_from([1, 3, 4, 7]),
    kind=st.sampled_from(KINDS),
    window=st.none() | st.integers(1, 200),
)
def test_cpu_kernels_equal_attention(make_kernel, seed, page_size, group, kind, window):
    dim, dtype, quantized = kind
    tolerance = 5e-2 if dtype == torch.bfloat16 else 1e-4  # a CPU that multiplies bf16 rounds the weights
    assert kernel_error(make_kernel, seed, page_size, group, dim, dtype, quantized, window) < tolerance


@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("generic", ""),
        ("haswell", "+avx2,+fma,+f16c"),
        ("cooperlake", "+avx2,+fma,+f16c,+avx512f,+avx512dq,+avx512bw,+avx512vl,+avx512bf16"),
    ],
)
def test_the_numba_kernel_is_right_on_older_cpus(name, features):
    host = set(get_host_cpu_features().flatten().split(","))
    if platform.machine() != "x86_64" or not host >= set(features.split(",")) - {""}:
        pytest.skip("this CPU cannot run that one's code")
    if ("+avx512f" in host, "+amx-bf16" in host) == ("+avx512f" in features, False) and features:
        pytest.skip("the other tests run this code")
    code = (
        "import torch; from tests.helpers.pages import kernel_error, numba_kernel; "
        "print(kernel_error(numba_kernel, 0, 5, 3, 48, torch.bfloat16, window=99))"
    )
    older = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=ENVIRONMENT | older, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < (2e-2 if "bf16" in features else 1e-4)


def test_an_odd_head_size_runs_on_the_reference(tmp_path, caplog):
    folder, tokens = make_model(tmp_path, head_dim=6), random_tokens(30)
    with LLM(folder, **SMALL_STEPS) as llm:
        assert llm.generate(tokens, max_tokens=5).token_ids == expected_greedy(folder, tokens, 5)
    assert "plain torch" in caplog.text


def test_a_wrong_kernel_is_passed_over(llama, monkeypatch, caplog):
    with open_engine(llama) as engine:
        assert engine.core.executor.runner.kernels.paged.name == "numba"
    attend = cpu.Paged()
    monkeypatch.setattr(
        cpu, "Paged", lambda: lambda q, pool, work, _, scale: attend(q, pool, work, None, scale)
    )
    with open_engine(llama) as engine:
        assert engine.core.executor.runner.kernels.paged.name == "torch"
    assert "against the reference" in caplog.text


def triton_job(*args, **variables):
    """Triton settles at import whether it interprets, so each job is a process."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.helpers.triton_jobs", *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_triton_kernel_equals_attention_in_its_interpreter():
    errors = triton_job("interpret", TRITON_INTERPRET="1")
    assert len(errors) > 5 and {case: error for case, error in errors.items() if not error < 1} == {}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_triton_kernel_compiles_within_shared_memory(capability, tmp_path):
    needs = triton_job("compile", capability, TRITON_CACHE_DIR=str(tmp_path))
    assert len(needs) > 3 and 0 < max(needs.values()) <= SHARED_MEMORY[capability], needs
