"""Whole models over real ranks, against transformers."""

from itertools import islice
from random import Random

import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

from ringattn import LLM
from ringattn.tools.haystack import village_sentences
from tests.helpers.checks import FAMILIES, ORIGINAL, check, mean_error, scores_and_answers
from tests.helpers.ranks import agreed
from tests.helpers.tiny import (
    SMALL_STEPS,
    SMOL,
    edit_json,
    expected_greedy,
    expected_scores,
    make_model,
    random_tokens,
)

ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "longrope": {"short_factor": [1.0, 1.1] * 4, "long_factor": [1.5, 4.0] * 4, **ORIGINAL},
    "proportional": {"factor": 2.0, "partial_rotary_factor": 0.5},
}


@pytest.mark.parametrize(
    ("family", "kind"),
    [(f, kind) for f in FAMILIES for kind in ROPES if f != "phi3" or kind in ("default", "longrope")],
)
def test_each_architecture_with_each_rope(tmp_path, family, kind):
    rope = {"rope_type": kind, "rope_theta": 5000.0, **ROPES[kind]}
    longest = 32 if kind == "dynamic" else 128
    folder = make_model(
        tmp_path, family, rope_parameters=rope, max_position_embeddings=longest, **FAMILIES[family]
    )
    check(folder, 3, [random_tokens(11), random_tokens(83, seed=1)])


def test_partial_rotary_factor(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **factors}
    check(make_model(tmp_path, "phi3", rope_parameters=rope, **ORIGINAL), 2, [random_tokens(50)])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_any_length_on_any_number_of_ranks(llama, ranks):
    lengths = {1, ranks - 1, ranks + 1, 2 * ranks + 1} - {0}
    rotating = SMALL_STEPS | {"block_size": 1, "query_threshold": 0}
    check(llama, ranks, [random_tokens(length, seed=length) for length in lengths], options=rotating)
    check(
        llama, ranks, [random_tokens(2999)], options={"dtype": "float32", "chunk_size": 256, "device": "cpu"}
    )


def answer_with_poisoned_memory(folder):
    torch.use_deterministic_algorithms(True)  # torch.empty then gives NaN
    assert torch.empty(1).isnan()
    return scores_and_answers(folder, [[7]], 12, SMALL_STEPS | {"kv_cache_memory": "1MiB"})[1][0]


def test_empty_shards_are_neutral_even_if_they_hold_nan(llama):
    assert agreed(4, answer_with_poisoned_memory, llama) == expected_greedy(llama, [7], 12)


@pytest.mark.parametrize("window", [1, 4, 17])
def test_windows_count_global_positions(tmp_path, window):
    # transformers' own cache is wrong for a window of 1
    check(make_model(tmp_path, "mistral", sliding_window=window), 4, [random_tokens(64)], cached=False)


def test_a_window_that_qwen_does_not_use_is_off(tmp_path):
    folder = make_model(tmp_path, "qwen2")
    edit_json(tmp_path / "config.json", sliding_window=4, max_window_layers=0, layer_types=...)
    check(folder, 2, [random_tokens(40)])


def test_dynamic_scaling_keeps_no_state(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    folder = make_model(tmp_path, rope_parameters=rope, max_position_embeddings=32)
    long = random_tokens(100)
    check(folder, 3, [long[:30], long[:40], long, long[:30], long[:40], long[:45]])


def test_longrope_prefills_again_at_its_boundary(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        **ROPES["longrope"],
        "original_max_position_embeddings": 16,
    }
    folder = make_model(tmp_path, rope_parameters=rope, max_position_embeddings=64)
    tokens = random_tokens(20)
    check(folder, 2, [tokens[:12], tokens[:16], tokens, tokens[:12]], count=10, cached=False)


@pytest.mark.parametrize(
    ("ranks", "dtype"), [(1, "bfloat16"), (2, "bfloat16"), (8, "bfloat16"), (2, "float16")]
)
def test_16_bit_error_stays_near_that_of_transformers(llama, ranks, dtype):
    tokens = random_tokens(1500)
    exact = expected_scores(llama, tokens)
    options = {"dtype": dtype, "block_size": 8, "chunk_size": 128, "query_threshold": 8, "device": "cpu"}
    (scores,), _ = agreed(ranks, scores_and_answers, llama, [tokens], 1, options)
    assert mean_error(scores, exact) <= 1.5 * mean_error(
        expected_scores(llama, tokens, getattr(torch, dtype)), exact
    )


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_scores_never_need_all_logits_at_once(tmp_path):
    folder, tokens = make_model(tmp_path, vocab_size=40_000), random_tokens(1500)
    with (
        LLM(folder, dtype="float32", device="cpu", kv_cache_memory="1MiB") as llm,
        LargestTensor() as largest,
    ):
        scores = llm.score(tokens)
    assert scores == approx(expected_scores(folder, tokens), abs=1e-3)
    assert 0 < largest.elements < 1500 * 40_000 / 4


def test_real_model():
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(SMOL).encode("".join(islice(village_sentences(Random(1)), 60)))
    assert len(tokens) > 600
    check(SMOL, 2, [tokens], count=8, options={"dtype": "float32", "chunk_size": 256, "device": "cpu"})

    tokens = tokens[:300]  # bf16 is slow on a CPU without instructions for it
    exact = expected_scores(SMOL, tokens)
    (scores,), _ = agreed(2, scores_and_answers, SMOL, [tokens], 1, {"dtype": "bfloat16", "device": "cpu"})
    assert mean_error(scores, exact) <= 1.5 * mean_error(expected_scores(SMOL, tokens, torch.bfloat16), exact)
