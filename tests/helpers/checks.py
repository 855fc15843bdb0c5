"""Whole models on real ranks, compared with transformers."""

import torch
from pytest import approx

from ringattn import LLM
from tests.helpers.ranks import agreed
from tests.helpers.tiny import (
    SMALL_STEPS,
    expected_greedy,
    expected_scores,
)

ORIGINAL = {"original_max_position_embeddings": 32}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 13, "head_dim": 16},
    "ministral": {
        "sliding_window": 9,
        "head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {"head_dim": 16, "hidden_size": 48, "shard_size": "100KB"},
    "phi3": {"sliding_window": 40, **ORIGINAL},
}


def scores_and_answers(folder, prompts, count, options):
    with LLM(folder, **options) as llm:
        answers = [llm.generate(prompt, max_tokens=count, ignore_eos=True).token_ids for prompt in prompts]
        return [llm.score(prompt) for prompt in prompts], answers


def check(folder, ranks, prompts, count=6, options=SMALL_STEPS, cached=True):
    scores, answers = agreed(ranks, scores_and_answers, folder, prompts, count, options)
    for prompt, score, answer in zip(prompts, scores, answers, strict=True):
        assert score == approx(expected_scores(folder, prompt), abs=1e-3), len(prompt)
        assert answer == expected_greedy(folder, prompt, count, cached), len(prompt)


def mean_error(scores, exact):
    return float((torch.tensor(scores) - torch.tensor(exact)).abs().mean())
