import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter

from ringattn import InputError
from ringattn.attention.backends import choice, cpu, cuda
from ringattn.attention.backends.contract import reference
from ringattn.ops import pointwise
from tests.helpers import standins
from tests.helpers.engines import logprobs, open_engine
from tests.helpers.tiny import expected_scores, make_model, random_tokens

CPU = torch.device("cpu")
CUDA_KERNELS = ["flash3", "flash4", "cudnn", "flash2", "torch-flash", "efficient"]
choose = choice.choose_kernel.__wrapped__


@pytest.fixture
def pretend_cuda(monkeypatch, llama):  # transformers must look for flash-attn before it seems to be there
    standins.install(monkeypatch)
    monkeypatch.setattr(choice, "candidates", lambda device, dtype: CUDA_KERNELS)
    monkeypatch.setitem(choice.LOADERS, "cudnn", partial(cuda.cudnn, 256))
    monkeypatch.setattr("ringattn.engine.startup.choose_kernel", choose)


def test_the_reference_is_attention():
    q, k, v = torch.randn(9, 6, 8), torch.randn(9, 2, 8), torch.randn(9, 2, 8)
    expected = F.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), is_causal=True, scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(reference(q, k, v, True, 0.3)[0], expected.transpose(0, 1))


@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_cuda_adapters_run_a_model_on_their_stand_ins(pretend_cuda, tmp_path, name):
    folder = make_model(tmp_path, "qwen2", use_sliding_window=True, sliding_window=99, max_window_layers=1)
    tokens = random_tokens(1300)
    with open_engine(
        folder, {}, dtype="float16", attention_backend=name, chunk_size=256, device="cpu"
    ) as engine:
        assert engine.core.executor.runner.ring.kernel.name == name
        errors = torch.tensor(logprobs(engine.score(tokens))) - torch.tensor(expected_scores(folder, tokens))
    assert errors.abs().mean() < 0.02


@pytest.mark.parametrize("name", ["cudnn", "torch-flash", "efficient"])
@pytest.mark.parametrize(
    ("count", "keys", "causal"), [(1, 999, False), (8192, 32768, False), (8192, 8192, True)]
)
def test_torch_calls_on_meta_tensors(name, count, keys, causal):
    q, k = (
        torch.empty(n, heads, 128, dtype=torch.bfloat16, device="meta")
        for n, heads in ((count, 32), (keys, 8))
    )
    out, lse = choice.LOADERS[name]().attend(q, k, k, causal, 0.1)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, q.dtype, (count, 32), torch.float32)


def test_a_wrong_or_absent_kernel_is_passed_over(pretend_cuda, monkeypatch, caplog):
    def base_two(*args, **kwargs):
        out, lse, *_ = standins.flash3(*args, **kwargs)
        return out, lse * 1.4427

    monkeypatch.setattr(sys.modules["flash_attn_interface"], "flash_attn_with_kvcache", base_two)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    assert choose("auto", CPU, torch.bfloat16, 4, 2, 16).name == "cudnn"
    assert "flash3 failed its check" in caplog.text
    with pytest.raises(InputError, match="flash4 is not installed"):
        choose("flash4", CPU, torch.bfloat16, 4, 2, 16)


def test_a_kernel_for_another_device_is_refused():
    with pytest.raises(InputError, match="flash2 does not run"):
        choose("flash2", CPU, torch.bfloat16, 4, 2, 16)


@settings(max_examples=60)
@given(
    count=st.sampled_from([1, 3, 40, 129, 700, 2100]),
    keys=st.sampled_from([1, 17, 600, 2049, 4500]),
    causal=st.booleans(),
    group=st.integers(1, 3),
    sharpness=st.sampled_from([0.0, 0.25, 3.0, 30.0]),
)
def test_the_cpu_kernel_is_exact_for_any_spread_of_scores(count, keys, causal, group, sharpness):
    torch.manual_seed(count + keys)
    q, (k, v) = torch.randn(count, 2 * group, 16), torch.randn(2, count if causal else keys, 2, 16)
    results = cpu.dense(q, k, v, causal, sharpness)
    torch.testing.assert_close(results, reference(q, k, v, causal, sharpness), atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize("order", [(-200.0, 200.0), (200.0, -200.0)])
def test_merging_extreme_blocks_gives_the_dominant_one(order):
    blocks = {value: torch.randn(3, 2, 4) for value in order}
    out, lse = torch.zeros(3, 2, 4), torch.full((3, 2), -torch.inf)
    for value in order:
        pointwise.merge(out, lse, blocks[value], torch.full((3, 2), value))
    assert torch.equal(out, blocks[200.0]) and (lse == 200).all()

    partials = [F.pad(blocks[value], (0, 1), value=value) for value in order]
    nothing = F.pad(torch.zeros(3, 2, 4), (0, 1), value=-torch.inf)
    assert torch.equal(pointwise.merge_ranks(torch.stack([nothing, *partials]), torch.float32), blocks[200.0])


def test_compiled_steps_do_not_compile_again_for_new_lengths(llama, monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(
        "ringattn.engine.startup.pointwise_for", lambda *_: pointwise.compile_pointwise(backend=counter)
    )
    with open_engine(llama) as engine:
        engine.warm_up()
        compiled = counter.frame_count
        for length in (1, 2, 5, 37, 64, 101):
            tokens = random_tokens(length, seed=length)
            engine.generate(tokens, max_tokens=5)
            assert logprobs(engine.score(tokens)) == pytest.approx(expected_scores(llama, tokens), abs=1e-3)
    assert 0 < compiled == counter.frame_count
