"""What real clients send, and the errors and defaults that they expect."""

import json
import shutil

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from ringattn import LLM
from tests.helpers.processes import serving
from tests.helpers.tiny import SMALL_STEPS, edit_json

DEFAULTS = {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3}
USER = {"role": "user", "content": "Hi"}
DAMAGED = 263  # this token's embedding is NaN


@pytest.fixture(scope="module")
def model(chatty, tmp_path_factory):
    folder = shutil.copytree(chatty, tmp_path_factory.mktemp("clients") / "model")
    edit_json(folder / "generation_config.json", do_sample=True, min_p=0.1, **DEFAULTS)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][DAMAGED] = torch.nan
    tensors["lm_head.weight"][DAMAGED] = 0
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    documents = tmp_path_factory.mktemp("documents")
    (documents / "broken").mkdir()
    (documents / "broken/document.safetensors").write_text("half a file")
    with serving(model, "--kv-cache-memory=100KiB", "--document-dir", documents) as opened:
        yield opened


def chat(server, **fields):
    body = {"messages": [USER], "max_tokens": 8, "temperature": 0} | fields
    status, reply = server.call("/v1/chat/completions", json.dumps(body))
    return status, json.loads(reply)


def test_the_checkpoints_sampling_values_are_the_services_defaults(server, model):
    def served(**given):
        extra = {"ignore_eos": True} | given
        reply = server.client.completions.create(model=server.model, prompt=[5, 6], seed=3, extra_body=extra)
        return reply.choices[0].text

    plain = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    with LLM(model, **SMALL_STEPS) as llm:
        texts = [
            llm.generate([5, 6], max_tokens=16, seed=3, ignore_eos=True, **options).text
            for options in (DEFAULTS, DEFAULTS | {"top_k": 2}, plain, {})
        ]
    assert texts == [served(), served(top_k=2), served(**plain), served(temperature=0, repetition_penalty=1)]
    assert len(set(texts)) == 4
    assert "temperature=0.6, top_p=0.9, top_k=5, repetition_penalty=1.3" in server.log
    assert "Not applied from generation_config.json: min_p" in server.log


def test_no_two_choices_or_seeds_draw_alike(server):
    options = {"n": 3, "temperature": 5, "top_p": 1, "max_tokens": 6, "extra": {"top_k": 100}}
    texts = [
        one.text for seed in (-1, 0, 1, -1) for one in server.complete([5], seed=seed, **options).choices
    ]
    assert len(set(texts)) == 9 and texts[:3] == texts[9:]


def test_fields_that_cannot_change_the_answer_are_accepted(server):
    history = [USER, {"role": "assistant", "content": "Yes"}, USER]
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    answer = {"reasoning_content": "Hm", "refusal": None, "annotations": [{}], "tool_calls": [], "parsed": {}}
    dressed = [USER | {"content": [part]}, history[1] | answer, USER | {"content": ["Hi"]}]
    harmless = {"store": True, "metadata": {"a": "b"}, "prompt_cache_retention": "24h", "priority": 1}
    neutral = {"min_tokens": 0, "skip_special_tokens": True, "stop_token_ids": [], "modalities": ["text"]}
    status, reply = chat(server, messages=dressed, add_generation_prompt=True, **harmless, **neutral)
    assert status == 200 and reply["choices"] == chat(server, messages=history)[1]["choices"]


def test_vllms_switches_reach_the_template_and_the_stream(server):
    messages = [USER, {"role": "assistant", "content": "Yes"}]
    switches = {"continue_final_message": True, "add_generation_prompt": False}
    continued = chat(server, messages=messages, **switches)[1]
    assert (
        continued["choices"] == chat(server, messages=messages, chat_template_kwargs=switches)[1]["choices"]
    )
    assert continued["usage"]["prompt_tokens"] < chat(server, messages=messages)[1]["usage"]["prompt_tokens"]
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(server.complete([5], max_tokens=3, stream=True, stream_options=usage))
    assert chunks[0].usage.completion_tokens >= 1 and chunks[-2].usage == chunks[-1].usage


@pytest.mark.parametrize(
    ("fields", "status", "code", "param"),
    [
        ({"min_tokens": 3}, 400, "unsupported_parameter", "min_tokens"),
        ({"cache_salt": "mine"}, 400, "unsupported_parameter", "cache_salt"),
        ({"messages": [USER | {"tool_calls": [{}]}]}, 400, "unsupported_parameter", "tool_calls"),
        ({"n": 2, "best_of": 3}, 400, "unsupported_parameter", "best_of"),
        ({"messages": [USER | {"content": [{"image_url": {}}]}]}, 400, "unsupported_parameter", "image_url"),
        ({"temprature": 1}, 400, "unknown_parameter", "temprature"),
        ({"messages": None}, 400, "missing_required_parameter", "messages"),
        ({"n": "2"}, 400, "invalid_type", "n"),
        ({"repetition_penalty": 1e300}, 400, "invalid_value", "repetition_penalty"),
        ({"model": "gpt"}, 404, "model_not_found", "model"),
        ({"messages": [USER | {"content": "x" * 5000}]}, 400, "context_length_exceeded", None),
        ({"max_tokens": 1000}, 400, "context_length_exceeded", None),
        ({"messages": [USER | {"content": "x a"}]}, 500, "server_error", None),
        ({"messages": [USER | {"content": "x a"}], "stream": True}, 500, "server_error", None),
        ({"document": "broken"}, 500, "server_error", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_have_codes_and_no_advice_about_flags(server, fields, status, code, param):
    got, reply = chat(server, **fields)
    error = reply["error"]
    assert (got, error["code"], error["param"]) == (status, code, param), error
    assert " --" not in error["message"] and "max_model_len" not in error["message"]
    assert ("This model's maximum context length is" in error["message"]) == (
        code == "context_length_exceeded"
    )


def test_the_advice_goes_to_the_log(server):
    with pytest.raises(openai.InternalServerError, match="not finite"):
        server.complete([DAMAGED], max_tokens=1, echo=True, logprobs=0)
    assert "try --dtype bfloat16" in server.log
