"""The protocol, against a real server on two ranks and with the official client."""

import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random
from urllib.parse import urlsplit

import openai
import pytest
from pytest import approx
from transformers import AutoTokenizer

from ringattn import LLM
from tests.helpers.engines import TOKEN_BYTES
from tests.helpers.processes import ENVIRONMENT, ROOT, serving, wait_for
from tests.helpers.tiny import SMALL_STEPS, SMOL, expected_greedy, expected_scores, random_tokens

PROMPT = random_tokens(30)
CHAT = [{"role": "user", "content": "Which river?"}]


@pytest.fixture(scope="module")
def server(chatty):
    with serving(
        chatty, "--ranks=2", "--max-body-size=6MB", "--max-model-len=600", "--kv-cache-memory=200KiB"
    ) as opened:
        yield opened
        assert "Traceback" not in opened.log and "Which river" not in opened.log


@pytest.fixture(scope="module")
def tokenizer(chatty):
    return AutoTokenizer.from_pretrained(chatty)


def chat(server, messages=CHAT, extra=None, **options):
    options = {
        "temperature": 0,
        "max_tokens": 12,
        "extra_body": {"ignore_eos": True} | (extra or {}),
    } | options
    return server.client.chat.completions.create(model=server.model, messages=messages, **options)


def test_echoed_scores_and_the_answer_are_those_of_transformers(server, chatty, tokenizer):
    answer = expected_greedy(chatty, PROMPT, 6)
    for _ in range(2):  # the second time, the prompt is cached
        (choice,) = server.complete(PROMPT, max_tokens=6, echo=True, logprobs=2).choices
        found = choice.logprobs
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == approx(expected_scores(chatty, PROMPT + answer), abs=1e-3)
        assert all(
            max(top.values()) == value
            for top, value in zip(found.top_logprobs[-6:], found.token_logprobs[-6:], strict=True)
        )
    (choice,) = server.complete("é the a", max_tokens=0, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.tokens[-2:], choice.logprobs.text_offset[-2:]) == (
        "é the a",
        ["the", " a"],
        [2, 5],
    )
    (choice,) = server.complete("<|im_start|>the a", max_tokens=0, echo=True, logprobs=0).choices
    assert choice.logprobs.text_offset == [0, 0, 12, 15]


def test_lists_of_prompts_with_n_and_seeds(server):
    first, again = (
        server.complete(["One", "Two"], n=2, seed=3, temperature=1.5, max_tokens=9) for _ in range(2)
    )
    texts = [choice.text for choice in first.choices]
    assert texts == [choice.text for choice in again.choices] and len(set(texts)) == 4
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3]
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (8, 36)


def test_a_chat_streams_what_it_would_answer(server, chatty, tokenizer):
    tokens = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, opening="So")["input_ids"]
    scores = expected_scores(chatty, tokens + expected_greedy(chatty, tokens, 12))[-12:]
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    options = {"extra": {"chat_template_kwargs": {"opening": "So"}}, "logprobs": True, "top_logprobs": 3}
    (whole,) = chat(server, parts, **options).choices
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    assert [entry.logprob for entry in whole.logprobs.content] == approx(scores, abs=1e-3)
    assert [len(entry.top_logprobs) for chunk in chunks for entry in chunk.choices[0].logprobs.content] == [
        3
    ] * 12
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.prompt_tokens_details.cached_tokens == len(tokens) - 1 == last.usage.prompt_tokens - 1
    assert (
        chat(server, [*CHAT, whole.message.model_dump(), *CHAT], max_tokens=None, stop="e")
        .choices[0]
        .finish_reason
        == "stop"
    )


def test_a_document_stands_for_its_text(server):
    text = "The Nile is long. " * 12
    document = server.add_document(text, system="Be brief.")
    named = chat(server, extra={"document": document["id"]})
    sent = chat(
        server,
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"{text}\n\nWhich river?"}],
    )
    assert (
        named.choices == sent.choices
        and named.usage.prompt_tokens_details.cached_tokens >= document["tokens"] > 200
    )
    assert server.client.get("/documents", cast_to=object)["data"] == [document]
    assert server.metric("kv_used_bytes") == TOKEN_BYTES * 4 * -(-document["tokens"] // 4)  # whole pages
    assert server.client.delete(f"/documents/{document['id']}", cast_to=object)["deleted"]
    with pytest.raises(openai.NotFoundError):
        chat(server, extra={"document": document["id"]})


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ('"prompt": [264]', 400, "outside the vocabulary"),
        ('"prompt": ""', 400, "empty"),
        ('"prompt": [[]]', 400, "empty"),
        ('"prompt": "\\ud800"', 400, "surrogate"),
        ('"prompt": "a", "\\ud800": 1', 400, "not implemented"),
        ('"prompt": "a", "temperature": NaN', 400, "temperature"),
        ('"prompt": "a", "presence_penalty": 0.5', 400, "presence_penalty is not implemented"),
        ('"prompt": "a", "guided_json": {}', 400, "guided_json"),
        ('"prompt": "a", "model": "gpt"', 404, "gpt"),
        ('"prompt": "a", "document": "../x"', 404, "no document"),
        (f'"prompt": {[5] * 601}', 400, "This model's maximum context length is 600"),
        ('"prompt": ' + "[" * 9999, 400, "body"),
        ('"prompt": "a",', 400, "JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_named(server, fields, status, named):
    got, body = server.call("/v1/completions", f"{{{fields}}}")
    assert got == status and named in json.loads(body)["error"]["message"]


def test_a_client_cannot_bring_its_own_template(server):
    with pytest.raises(openai.BadRequestError, match="cannot set chat_template"):
        chat(server, extra={"chat_template_kwargs": {"chat_template": "{{ 1 }}"}})


def test_a_foreign_host_name_is_refused_without_a_key(server):
    assert server.call("/v1/documents", Host="pages.example")[0] == 403


def test_a_large_body_is_refused_before_it_is_read(server):
    for framing, body in (
        ("Content-Length: 9000000", b""),
        ("Transfer-Encoding: chunked", b"900000\r\n" + b" " * 6_000_001),
    ):
        address = urlsplit(server.url)
        with socket.create_connection((address.hostname, address.port), timeout=30) as line:
            line.sendall(f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n\r\n".encode() + body)
            assert b" 413 " in line.recv(99)


def test_health_answers_while_megabytes_are_tokenized(server, tokenizer):
    assert json.loads(server.call("/tokenize", '{"prompt": "the end"}')[1])["tokens"] == tokenizer.encode(
        "the end"
    )
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(server.call, "/tokenize", json.dumps({"prompt": "the river " * 500_000}))
        answered = 0
        while not large.done():
            answered += server.call("/health")[0] == 200
    assert large.result()[0] == 200 and answered > 50


def test_schemathesis_finds_nothing(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    args = ["run", f"{server.url}/openapi.json", f"--checks={checks}", "--max-examples=10", "--seed=1"]
    done = subprocess.run(
        ["schemathesis", *args], env=ENVIRONMENT, cwd=tmp_path, capture_output=True, text=True
    )
    for document in server.client.get("/documents", cast_to=object)["data"]:
        server.client.delete(f"/documents/{document['id']}", cast_to=object)
    assert done.returncode == 0, done.stdout


def test_documented_examples(server):
    page = (
        (ROOT / "docs/service.md")
        .read_text()
        .replace("http://127.0.0.1:8000", server.url)
        .replace(SMOL, server.model)
    )
    examples = re.findall(r"```(sh|python)\n((?:curl|import).*?)```", page, re.DOTALL)
    for language, code in examples:
        runner = ["bash", "-e"] if language == "sh" else [sys.executable]
        done = subprocess.run([*runner, "-c", code], capture_output=True, text=True, errors="replace")
        assert done.returncode == 0 and done.stdout and '"error":{' not in done.stdout.replace(" ", ""), done
    assert len(examples) >= 2


def test_a_thousand_mixed_requests_equal_their_solo_runs(server, chatty):
    random, documents = Random(0), [random_tokens(40 + 25 * seed, seed) for seed in range(8)]
    kinds = [
        (
            random.choice(documents)[: random.randint(1, 220)] + random_tokens(random.randint(0, 9), seed),
            random.randint(1, 9),
            seed % 2,
            seed,
        )
        for seed in range(150)
    ]
    with LLM(chatty, **SMALL_STEPS | {"chunk_size": 256}, enable_prefix_caching=False) as llm:
        solo = [
            llm.generate(p, max_tokens=n, temperature=t, seed=s, ignore_eos=True).text for p, n, t, s in kinds
        ]

    def run(index):
        prompt, count, temperature, seed = kinds[choice := Random(index).randrange(len(kinds))]
        if index % 5 == 0:
            server.complete(prompt, max_tokens=99, stream=True).close()
            return True
        return (
            server.complete(prompt, max_tokens=count, temperature=temperature, seed=seed).choices[0].text
            == solo[choice]
        )

    wait_for(lambda: server.metric("requests_running") == 0)
    used, memory, finished = (
        server.metric(name) for name in ("kv_used_bytes", "resident_memory_bytes", "requests_total")
    )
    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(run, range(1000)))
    wait_for(lambda: server.metric("requests_total") == finished + 1000)
    wait_for(lambda: server.metric("kv_used_bytes") == used)
    assert 0.5 < server.metric("kv_held_bytes") / (2 * server.metric("kv_budget_bytes")) <= 1
    assert server.metric("resident_memory_bytes") < memory + 32 * 2**20
