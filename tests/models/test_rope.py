import logging
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from ringattn import LLM, InputError
from ringattn.config.architecture import read_architecture
from ringattn.models.rope import attention_factor, frequencies, tables
from tests.helpers import shapes
from tests.helpers.tiny import SMALL_STEPS, edit_json, expected_scores, make_model, random_tokens

YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


def rope_of(config, override=None):
    return read_architecture(config, override).rope


def transformers_rotary(config):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    return LlamaRotaryEmbedding(LlamaConfig(**{k: v for k, v in config.items() if k != "model_type"}))


def test_tables_are_computed_in_fp32_and_cast_once():
    positions = torch.tensor([256, 257, 131_070, 131_071, 1_048_574, 1_048_575])
    rope = rope_of(shapes.LLAMA_8B)
    cos, sin = tables(rope, positions.float()[:, None] * frequencies(rope, 2**20), torch.bfloat16)
    expected = transformers_rotary(shapes.LLAMA_8B)(torch.zeros(1, dtype=torch.bfloat16), positions[None])
    assert torch.equal(cos[:, 0], expected[0][0])
    assert torch.equal(sin[:, 0, 64:], expected[1][0, :, 64:])
    assert not any(torch.equal(a, b) for a, b in zip(cos[::2], cos[1::2], strict=True))


@given(
    st.fixed_dictionaries(
        {"factor": st.floats(1, 64), "original_max_position_embeddings": st.integers(64, 40_000)},
        optional={
            "beta_fast": st.floats(8, 64),
            "beta_slow": st.floats(0.5, 4),
            "truncate": st.booleans(),
            "attention_factor": st.floats(0.5, 2),
            "mscale": st.floats(0.5, 2),
            "mscale_all_dim": st.floats(0.5, 2),
        },
    )
)
def test_yarn_equals_transformers(values):
    config = shapes.SMOL_135M | {"rope_scaling": {"rope_type": "yarn", **values}}
    rope, expected = rope_of(config), transformers_rotary(config)
    torch.testing.assert_close(frequencies(rope, 1), expected.inv_freq, rtol=1e-6, atol=0)
    assert attention_factor(rope) == approx(expected.attention_scaling)


def scores(folder, **options):
    with LLM(folder, **SMALL_STEPS, **options) as llm:
        return llm.score(random_tokens(60))


def test_every_spelling_gives_the_same_result(editable):
    unscaled, results = scores(editable), []
    overridden = scores(editable, rope_parameters={"rope_type": "yarn", **YARN})
    for name, key in (
        ("rope_scaling", "type"),
        ("rope_scaling", "rope_type"),
        ("rope_parameters", "rope_type"),
    ):
        spelling = {"rope_scaling": ..., "rope_parameters": ..., name: {key: "yarn", **YARN}}
        edit_json(editable / "config.json", rope_theta=10000.0, **spelling)
        results.append(scores(editable))
    assert results == [overridden] * 3
    assert overridden == approx(expected_scores(editable, random_tokens(60)), abs=1e-3)
    assert overridden != approx(unscaled, abs=0.1)


def test_an_override_keeps_theta_and_is_logged(tmp_path, caplog):
    plain = make_model(tmp_path / "plain", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    edited = make_model(tmp_path / "edited", rope_parameters={"rope_type": "yarn", "rope_theta": 1e6, **YARN})
    with caplog.at_level(logging.INFO, "ringattn"):
        overridden = scores(plain, rope_parameters={"rope_type": "yarn", **YARN})
    assert overridden == approx(expected_scores(edited, random_tokens(60)), abs=1e-3)
    assert "rope_type=yarn, rope_theta=1000000.0" in caplog.text


@pytest.mark.parametrize(
    ("stored", "override", "named"),
    [
        ({}, {"rope_type": "yarm", "factor": 2}, "'yarm'. Did you mean 'yarn'"),
        ({}, {"rope_type": "yarn", "factor": 2, "beta_fsat": 8}, "beta_fsat"),
        ({}, {"factor": 2}, "factor but no rope_type"),
        ({}, {"rope_type": "yarn"}, "needs factor"),
        ({}, {"rope_type": "linear", "factor": 0.5}, "at least 1"),
        ({}, {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}, "32 values"),
        ({"rope_scaling": {"type": "linear", "rope_type": "yarn", "factor": 2}}, None, "but type 'linear'"),
        (
            {
                "rope_scaling": {"type": "yarn", "factor": 2},
                "rope_parameters": {"rope_type": "yarn", "factor": 4},
            },
            None,
            "2 in rope_scaling but to 4 in rope_parameters",
        ),
    ],
)
def test_bad_settings_are_named(stored, override, named):
    with pytest.raises(InputError, match=re.escape(named)):
        rope_of(shapes.SMOL_135M | stored, override)


@pytest.mark.parametrize(
    ("config", "override", "limit"),
    [
        (shapes.QWEN_2, None, 32_768),
        (shapes.QWEN_2, shapes.QWEN_YARN, 131_072),
        (shapes.QWEN_2 | {"rope_scaling": shapes.QWEN_YARN}, None, 131_072),
        (shapes.QWEN_3, shapes.QWEN_YARN, 131_072),
        (shapes.LLAMA_1B, None, 131_072),
        (shapes.LLAMA_1B, {"factor": 32.0}, 131_072),
        (shapes.YARN_LLAMA, None, 65_536),
        (shapes.DEEPSEEK, None, 16_384),
        (shapes.QWEN_1M, None, 262_144),
        (shapes.SMOL_135M | {"rope_scaling": {"type": "dynamic", "factor": 2}}, None, 16_384),
    ],
)
def test_limits(config, override, limit):
    assert rope_of(config, override).valid_length == limit


def test_the_refusal_says_why_a_million_is_not_valid():
    assert "dual chunk attention" in str(rope_of(shapes.QWEN_1M).refusal("The prompt has", 300_000, 262_144))


def test_a_long_prompt_is_refused_with_the_option_that_extends_the_model(editable):
    edit_json(editable / "config.json", max_position_embeddings=32)
    with pytest.raises(InputError, match=r'60 tokens.* 32 tokens\. .*--rope-parameters .*"factor": 2\.0'):
        scores(editable)
    with pytest.raises(InputError, match="max_model_len is 64 tokens"):
        scores(editable, max_model_len=64)
    assert len(scores(editable, rope_parameters={"rope_type": "yarn", "factor": 2.0})) == 59
    assert len(scores(editable, allow_extrapolation=True)) == 59
    with LLM(editable) as llm:
        out = llm.generate(random_tokens(30), max_tokens=10, ignore_eos=True)
    assert (len(out.token_ids), out.finish_reason) == (2, "length")
