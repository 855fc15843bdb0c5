"""Clients that leave, ranks that die or hang, and signals."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from urllib.request import urlopen

import openai
import pytest
import torch.distributed as dist
from transformers import AutoTokenizer

from ringattn import RingError
from ringattn.distributed.control import Lifeline
from ringattn.distributed.groups import launched_membership
from ringattn.engine.model_runner import ModelRunner
from ringattn.models.decoder import Decoder
from ringattn.server import async_engine
from ringattn.server.async_engine import AsyncEngine
from tests.helpers.engines import open_engine, request
from tests.helpers.processes import ENVIRONMENT, alive, children, serving, wait_for
from tests.helpers.ranks import on_ranks
from tests.helpers.tiny import add_tokenizer, expected_greedy, expected_scores, make_model, random_tokens

LONG = random_tokens(30_000)  # in steps of 16 tokens, this takes long enough to be interrupted


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return add_tokenizer(make_model(tmp_path_factory.mktemp("long"), max_position_embeddings=65536))


@pytest.fixture(scope="module")
def narrow(model):
    flags = [
        "--ranks=2",
        "--max-num-seqs=1",
        "--max-queue=2",
        "--heartbeat-seconds=0.05",
        "--kv-cache-memory=9MiB",
    ]
    environment = ENVIRONMENT | {"RINGATTN_API_KEY": "sesame"}
    with serving(model, *flags, key="sesame", env=environment) as server:
        yield server


def idle(server):
    wait_for(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 0)


def test_the_key_guards_all_but_health(narrow):
    assert urlopen(f"{narrow.url}/health").status == 200
    for path in ("/metrics", "/openapi.json", "/v1/documents"):
        with pytest.raises(OSError, match="401"):
            urlopen(narrow.url + path)
    with pytest.raises(openai.AuthenticationError):
        narrow.client.with_options(api_key="other").models.list()


def test_other_hosts_need_a_key(cli, model):
    status, _, err = cli("serve", "--model", model, "--host", "0.0.0.0")
    assert status == 2 and "--allow-unauthenticated" in err


def test_clients_leave_from_the_queue_and_from_prefill(narrow):
    with narrow.complete(LONG, stream=True) as running:
        lines = running.response.iter_lines()
        assert [next(lines) for _ in range(12)].count(": working") == 6
        queued = [narrow.complete([token], stream=True) for token in (5, 6)]
        assert urlopen(f"{narrow.url}/health").status == 200 and narrow.metric("requests_waiting") == 2
        with pytest.raises(openai.RateLimitError):
            narrow.complete([7])
        for stream in queued:
            stream.close()
        wait_for(lambda: narrow.metric("requests_waiting") == 0)
    idle(narrow)
    prefilled = int(wait_for(lambda: narrow.metric("prompt_tokens_total")))
    assert 0 < prefilled < len(LONG) / 2 and narrow.metric("generated_tokens_total") == 0
    *_, last = narrow.complete(LONG[: prefilled + 999], stream=True, stream_options={"include_usage": True})
    assert last.usage.prompt_tokens_details.cached_tokens == prefilled


def test_a_client_that_times_out_stops_its_decode(narrow):
    with pytest.raises(openai.APITimeoutError):
        narrow.complete([9], max_tokens=30_000, timeout=0.5)
    idle(narrow)
    assert narrow.metric("generated_tokens_total") < 20_000


def test_one_call_of_128_choices_starves_nobody_and_the_queue_keeps_its_limit(model):
    with serving(model, "--kv-cache-memory=40MiB") as server:
        with server.complete([5], n=128, max_tokens=60_000, stream=True) as crowd:
            next(crowd)
            assert server.complete([6], max_tokens=3, timeout=30).usage.completion_tokens == 3
            with pytest.raises(openai.RateLimitError):
                server.complete([7], n=128)
            assert 96 <= server.metric("requests_waiting") <= 128
        idle(server)


def test_a_small_cache_keeps_the_queues_limit_and_refuses_a_stream_with_a_status(model):
    with serving(model, "--kv-cache-memory=100KiB", "--max-queue=2") as server:
        prompts = [random_tokens(150, seed) for seed in range(4)]  # the batch has places, the pages only one
        with pytest.raises(openai.RateLimitError):
            server.complete(prompts, stream=True)
        assert len(server.complete(prompts[:3]).choices) == 3
        assert len(server.complete(LONG[:80], n=16, max_tokens=1).choices) == 16  # these share their pages
        server.add_document(LONG[:150])
        with pytest.raises(openai.BadRequestError, match="beside 1 document"):
            server.complete(LONG[200:300], stream=True)


def test_any_bytes_of_a_sentencepiece_model_are_answered(sentencepiece):
    tokenizer, stray = AutoTokenizer.from_pretrained(sentencepiece), [260, 3 + 0x0A, 3 + 0xE2, 260]
    with serving(sentencepiece) as server:
        (echoed,) = server.complete(stray, max_tokens=0, echo=True, logprobs=0).choices
        streamed = "".join(
            chunk.choices[0].text for chunk in server.complete([260], max_tokens=40, stream=True)
        )
    answer = expected_greedy(sentencepiece, [260], 40)
    assert echoed.text == "a\ufffd\ufffda" and "\ufffd" in streamed
    assert "a" + streamed == tokenizer.decode([260, *answer], skip_special_tokens=True)


def test_a_client_may_leave_while_its_prompt_is_scored(narrow):
    with pytest.raises(openai.APITimeoutError):
        narrow.complete(LONG, echo=True, logprobs=1, timeout=0.5)
    idle(narrow)
    assert narrow.complete([5], max_tokens=1).choices and "Traceback" not in narrow.log


def test_what_can_never_fit_is_refused_at_once(narrow):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 36,864"):
        narrow.complete(LONG * 2, stream=True)


@pytest.mark.parametrize("moment", ["loading", "idle", "prefill"])
def test_a_killed_rank_ends_the_service(model, moment):
    server = serving(model, "--ranks=3")
    ranks = wait_for(lambda: len(found := children(server.process)) == 2 and found)
    if moment != "loading":
        server.__enter__()
    stream = server.complete(LONG, stream=True) if moment == "prefill" else None
    os.kill(ranks[1], signal.SIGKILL)
    if stream:
        with pytest.raises(openai.APIError, match="Rank 2 was killed"):
            list(stream)
    assert server.process.wait(60 if moment == "loading" else 10) == 1
    assert server.log.count("Error: Rank 2") == 1 and "Traceback" not in server.log
    wait_for(lambda: not any(map(alive, ranks)))


def test_idling_is_harmless_and_a_hung_rank_is_caught(model):
    with serving(model, "--ranks=2", "--distributed-timeout-seconds=3") as server:
        time.sleep(3.5)
        assert server.complete([5], max_tokens=2).usage.completion_tokens == 2
        (rank,) = children(server.process)
        os.kill(rank, signal.SIGSTOP)
        with pytest.raises(openai.InternalServerError, match="did not answer"):
            server.complete([6])
        assert server.process.wait(20) == 1 and not alive(rank)


def test_health_follows_a_stopped_rank_and_sigterm_does_not_wait_for_it(model):
    with serving(model, "--ranks=2", "--drain-seconds=2") as server:
        (rank,) = children(server.process)
        stream = server.complete([5], max_tokens=60_000, stream=True)
        next(stream)
        os.kill(rank, signal.SIGSTOP)
        wait_for(lambda: server.call("/health")[0] == 503, 15)
        with pytest.raises(openai.InternalServerError, match="has not answered"):
            server.complete([6])
        os.kill(rank, signal.SIGCONT)
        wait_for(lambda: server.call("/health")[0] == 200)
        assert server.complete([6], max_tokens=2).usage.completion_tokens == 2

        os.kill(rank, signal.SIGSTOP)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(10) == 0
    wait_for(lambda: not alive(rank))


def health_around_slow_work(model):
    """Rank 1 takes long over each step, and once over the question whether it is alive."""
    async_engine._SILENT_SECONDS, naps, seen = 1.5, iter([2.5]), []
    if dist.get_rank():
        forward, figures = Decoder.forward, ModelRunner._figures
        Decoder.forward = lambda *args: (time.sleep(2.5), forward(*args))[1]
        ModelRunner._figures = lambda runner: (time.sleep(next(naps, 0)), figures(runner))[1]
    with open_engine(model) as blocking:
        if not blocking:
            return None
        engine, deltas = AsyncEngine(blocking.core, 9), []

        def is_healthy():
            with suppress(RingError):
                return engine.check_health() is None

        def watch():
            try:
                engine.submit([request([5], 1)], deltas.append)
                wait_for(lambda: seen.append(is_healthy()) or deltas)
                wait_for(lambda: not is_healthy(), 20)
                return all(seen) and wait_for(is_healthy)
            finally:
                engine.stop()

        with ThreadPoolExecutor(1) as pool:
            watching = pool.submit(watch)
            engine.run()
        return watching.result()


def test_a_long_step_is_healthy_and_an_idle_rank_that_hangs_is_not(llama):
    assert on_ranks(2, health_around_slow_work, llama)[0]


def test_sigterm_drains_under_torchrun_and_documents_come_back(model, tmp_path):
    text, question = random_tokens(90), random_tokens(3, 1)
    with serving(model, "--document-dir", tmp_path, torchrun=2) as server, ThreadPoolExecutor(1) as pool:
        kept, deleted = (server.add_document(tokens) for tokens in (text, text[::-1]))
        server.client.delete(f"/documents/{deleted['id']}", cast_to=object)
        answer = pool.submit(server.complete, [5], max_tokens=400)
        wait_for(lambda: server.metric("requests_running"))
        for rank in children(server.process):
            os.kill(rank, signal.SIGTERM)
        assert answer.result().usage.completion_tokens == 400 and server.process.wait(30) == 0
    assert [path.name for path in tmp_path.iterdir()] == [kept["id"]]

    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/document.safetensors").write_text("half a file")
    with serving(model, "--document-dir", tmp_path) as server:
        listed = server.client.get("/documents", cast_to=object)["data"]
        assert listed[0] == kept and (listed[1]["status"], "damaged" in listed[1]["error"]) == (
            "failed",
            True,
        )
        out = server.complete(question, {"document": kept["id"]}, max_tokens=4, logprobs=0)
        assert out.usage.prompt_tokens_details.cached_tokens == 90
        scores = expected_scores(model, text + question + expected_greedy(model, text + question, 4))[-4:]
        assert out.choices[0].logprobs.token_logprobs == pytest.approx(scores, abs=1e-3)
    assert server.process.returncode == 0


def outlive_a_rank():
    ended = []
    lifeline = Lifeline(launched_membership(), timedelta(seconds=60), lambda: ended.append(True))
    time.sleep(1)
    before = list(ended)
    dist.barrier()
    if dist.get_rank() == 1:
        lifeline.close()
    return before, wait_for(lambda: ended)


def test_the_lifeline_tells_every_rank_when_one_leaves():
    assert on_ranks(3, outlive_a_rank) == [([], [True])] * 3
