"""Tensor parallelism, 8-bit KV, offloading, and the memory cap."""

import gc
import sys
from random import Random
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.capacity import KV_HEAVY, STEPS, capped
from benchmarks.common import dummy_model
from ringattn import LLM, InputError
from ringattn.kv_cache.offload import host_tensor
from ringattn.ops.encoding import Encoding
from tests.helpers.checks import FAMILIES, check, mean_error
from tests.helpers.documents import DOCUMENT, A, load, save
from tests.helpers.engines import TOKEN_BYTES
from tests.helpers.ranks import agreed
from tests.helpers.tiny import SMALL_STEPS, expected_greedy, expected_scores, make_model, random_tokens

SPLIT = SMALL_STEPS | {"tensor_parallel": 2}


@pytest.mark.parametrize(
    ("family", "ranks"), [("llama", 4), ("llama", 6), ("phi3", 4), ("qwen2", 2), ("qwen3", 4)]
)
def test_meshes_match_transformers(tmp_path, family, ranks):
    folder = make_model(tmp_path, family, vocab_size=265, intermediate_size=97, **FAMILIES[family])
    check(folder, ranks, [[264], random_tokens(83)], options=SPLIT)


def weight_bytes(folder, ways):
    with LLM(folder, **SMALL_STEPS, tensor_parallel=ways) as llm:
        return [report.weight_bytes for report in llm.reports()]


def test_each_rank_reads_its_slice_only(llama):
    assert agreed(2, weight_bytes, llama, 2) == approx([weight_bytes(llama, 1)[0] / 2] * 2, rel=0.02)


@pytest.mark.parametrize(("ways", "named"), [(4, "These would: 1, 2"), (2, "must divide the ranks")])
def test_a_mesh_that_does_not_fit_is_refused(llama, ways, named):
    with pytest.raises(InputError, match=named):
        LLM(llama, tensor_parallel=ways)


def test_saved_documents_cross_meshes_and_tiers(llama, tmp_path):
    offloaded = {"kv_offload": True, "kv_cache_memory": TOKEN_BYTES * 11}
    agreed(4, save, llama, tmp_path / "split", SPLIT | offloaded)
    agreed(1, save, llama, tmp_path / "whole")
    expected = 101, expected_greedy(llama, DOCUMENT + A, 5)
    assert load(llama, tmp_path / "split", SMALL_STEPS | offloaded)[:2] == expected
    assert agreed(4, load, llama, tmp_path / "whole", SPLIT)[:2] == expected


def test_int8_rounds_each_row_to_half_a_step():
    encoding, kv = (
        Encoding(torch.float32, quantized=True),
        torch.randn(9, 2, 3, 16) * torch.logspace(-9, 4, 9).view(9, 1, 1, 1),
    )
    kv[0] = 0
    assert (
        (encoding.decode(encoding.encode(kv)) - kv).abs() <= kv.abs().amax(-1, keepdim=True) / 253.9
    ).all()


def scores_and_report(folder, tokens, options):
    with LLM(folder, **options) as llm:
        return llm.score(tokens), llm.reports()[0]


def test_int8_nearly_halves_memory_and_traffic(tmp_path):
    folder, tokens = make_model(tmp_path, head_dim=64, initializer_range=0.1), random_tokens(200)
    options = SMALL_STEPS | {
        "dtype": "bfloat16",
    }
    (_, wide), (scores, narrow) = (
        agreed(3, scores_and_report, folder, tokens, options | {"kv_cache_dtype": kind})
        for kind in ("auto", "int8")
    )
    assert min(wide.kv_bytes / narrow.kv_bytes, wide.kv_bytes_sent / narrow.kv_bytes_sent) >= 1.85
    assert mean_error(scores, expected_scores(folder, tokens)) < 0.03


def test_int8_documents_load_in_int8_engines_only(llama, tmp_path):
    int8 = SMALL_STEPS | {"kv_cache_dtype": "int8"}
    agreed(2, save, llama, tmp_path / "kv", int8)
    with LLM(llama, **int8) as llm:
        cold = llm.generate(DOCUMENT + A, max_tokens=5, ignore_eos=True).token_ids
    assert load(llama, tmp_path / "kv", int8)[:2] == (101, cold)
    with pytest.raises(InputError, match="other kv_cache_dtype"):
        load(llama, tmp_path / "kv")


class Allocations(TorchDispatchMode):
    """The most bytes of any tensor that is made."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_new = not function.is_view and not function._schema.is_mutable
        if isinstance(result, torch.Tensor) and is_new:
            self.most = max(self.most, result.nbytes)
        return result


def test_twenty_long_prompts_fit_the_pool_and_allocate_no_kv(llama):
    random, options = Random(0), {"block_size": 16, "chunk_size": 64, "kv_cache_memory": TOKEN_BYTES * 1312}
    with (
        LLM(llama, **SMALL_STEPS | options, attention_backend="torch-cpu") as llm,
        Allocations() as allocations,
    ):
        outs = [llm.generate(random_tokens(random.randrange(20, 1300), n), max_tokens=2) for n in range(20)]
        assert llm.reports()[0].kv_tokens == 1312
    one_layer = max(out.prompt_tokens for out in outs) * TOKEN_BYTES // 2
    assert 0 < allocations.most < one_layer / 4  # a parcel, whatever the length


@pytest.mark.skipif(sys.platform != "linux", reason="others may grant any amount of address space")
def test_a_pool_that_does_not_fit_is_refused_at_the_start(llama):
    with pytest.raises(InputError, match=r"reserved at the start\. Lower --kv-cache-memory"):
        LLM(llama, device="cpu", kv_cache_memory="900000TiB")


def under_pressure(folder, prompts, resident):
    budgets = {"kv_cache_memory": TOKEN_BYTES * resident, "kv_offload_memory": TOKEN_BYTES * (70 - resident)}
    with LLM(folder, **SMALL_STEPS, kv_offload=True, **budgets) as llm:
        answers, spilled = [], []
        for prompt in prompts:
            answers.append(llm.generate(prompt, max_tokens=5, ignore_eos=True).token_ids)
            for report in llm.reports():
                assert report.kv_bytes - report.offloaded_bytes <= budgets["kv_cache_memory"]
                spilled.append(report.offloaded_bytes)
        assert 0 < max(spilled) <= budgets["kv_offload_memory"]
        return answers, llm.score(prompts[0])


@pytest.mark.parametrize("resident", [0, 13])
def test_offloading_is_exact_and_keeps_both_budgets(llama, resident):
    prompts = [random_tokens(190), random_tokens(120) + A, random_tokens(6) + A, random_tokens(150, 5)]
    answers, scores = agreed(3, under_pressure, llama, prompts, resident)
    assert answers == [expected_greedy(llama, prompt, 5) for prompt in prompts]
    assert scores == approx(expected_scores(llama, prompts[0]), abs=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_four_ranks_finish_what_one_refuses_under_a_memory_cap(tmp_path):
    options, cap = dummy_model(tmp_path, **KV_HEAVY, num_hidden_layers=32) | STEPS, 740 * 2**20
    assert "Use more ranks" in capped(cap, "fill", options, 300)["refusal"]
    assert capped(cap, "fill", options | {"ranks": 4}, 300)["length"] == 300


def test_host_memory_stays_locked_while_any_view_lives(monkeypatch):
    locked = set()
    runtime = SimpleNamespace(
        cudaHostRegister=lambda at, *_: locked.add(at) or 0, cudaHostUnregister=locked.remove
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    view = host_tensor((4, 8), torch.bfloat16, torch.device("cuda"))[:2].detach()
    gc.collect()
    assert locked == {view.data_ptr()}
    del view
    assert not locked
