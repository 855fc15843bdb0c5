"""The Python interface."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ringattn import LLM, InputError, RingError
from ringattn.engine.core import EngineCore
from ringattn.models.decoder import Decoder
from tests.helpers.engines import TOKEN_BYTES
from tests.helpers.ranks import agreed, on_ranks
from tests.helpers.tiny import SMALL_STEPS, edit_json, expected_greedy, random_tokens

PROMPT = random_tokens(21)


@pytest.fixture(scope="module")
def llm(chatty):
    with LLM(chatty, **SMALL_STEPS) as opened:
        yield opened


def test_either_eos_list_stops(editable):
    answer = expected_greedy(editable, PROMPT, 8)
    for in_config, in_generation in ((answer[3], [2, 5]), (2, [2, answer[3]])):
        edit_json(editable / "config.json", eos_token_id=in_config)
        edit_json(editable / "generation_config.json", eos_token_id=in_generation)
        with LLM(editable, **SMALL_STEPS) as llm:
            stopped, full = (llm.generate(PROMPT, max_tokens=8, ignore_eos=flag) for flag in (False, True))
        assert (stopped.token_ids, stopped.finish_reason, stopped.text) == (answer[:4], "stop", "")
        assert (full.token_ids, full.finish_reason, full.prompt_tokens) == (answer, "length", 21)


def test_stream_and_stop(llm):
    whole = llm.generate("Once", max_tokens=60, ignore_eos=True).text
    assert "".join(llm.stream("Once", max_tokens=60, ignore_eos=True)) == whole
    stop = next(whole[i : i + 2] for i in range(5, len(whole)) if "\ufffd" not in whole[i : i + 2])
    out = llm.generate("Once", max_tokens=60, ignore_eos=True, stop=stop)
    assert (out.text, out.finish_reason) == (whole.split(stop)[0], "stop")


def test_lists_run_as_one_batch_and_come_back_in_order(llm, chatty, monkeypatch):
    prompts = [PROMPT, "Once", PROMPT[:3], np.array(PROMPT[5:9]), "Once"]
    chats = [[{"role": "user", "content": text}] for text in ("Why is that?", "Hi")]
    options = {"max_tokens": 20, "ignore_eos": True, "temperature": 0.8, "seed": 3}
    alone = [llm.generate(prompt, **options) for prompt in prompts] + [
        llm.chat(chat, **options) for chat in chats
    ]
    forward, steps = Decoder.forward, []
    monkeypatch.setattr(Decoder, "forward", lambda *args: steps.append(1) or forward(*args))
    together = llm.generate(prompts, **options) + llm.chat(chats, **options)
    assert [(out.text, out.prompt_tokens) for out in together] == [
        (out.text, out.prompt_tokens) for out in alone
    ]
    assert len(steps) == 2 * 20
    assert [out.token_ids for out in llm.generate(torch.tensor([PROMPT]), max_tokens=4)] == [
        expected_greedy(chatty, PROMPT, 4)
    ]


def test_a_bad_item_of_a_list_is_named_and_nothing_runs(llm):
    llm.reset_prefix_cache()
    with pytest.raises(InputError, match="Item 1 of the list: The prompt is empty"):
        llm.generate(["a", ""])
    with pytest.raises(InputError, match="Item 1 of the list: messages"):
        llm.chat([[{"role": "user", "content": "a"}], {"role": "user", "content": "b"}])
    assert llm.reports()[0].kv_tokens == 0


def test_an_item_that_does_not_fit_beside_the_documents_is_named(llama):
    with LLM(llama, kv_cache_memory=TOKEN_BYTES * 100, **SMALL_STEPS) as llm:
        llm.add_document(random_tokens(60))
        with pytest.raises(InputError, match=r"Item 1 of the list: .* beside 1 document"):
            llm.generate([[5], random_tokens(60, 1)], max_tokens=1)
        assert llm.generate([[5], [6]], max_tokens=1)[1].token_ids == expected_greedy(llama, [6], 1)


def test_a_wrong_argument_harms_no_open_stream(llm):
    whole = llm.generate("Once", max_tokens=30, ignore_eos=True).text
    pieces = llm.stream("Once", max_tokens=30, ignore_eos=True)
    first = next(pieces)
    with pytest.raises(TypeError):
        llm.load_document(None)
    with pytest.raises(InputError, match="named by"):
        llm.delete_document([])
    assert first + "".join(pieces) == whole


def test_seeds_repeat(llm):
    first, again, other = (
        llm.generate(PROMPT, temperature=1.5, seed=seed, max_tokens=12) for seed in (1, 1, 2)
    )
    assert first.token_ids == again.token_ids != other.token_ids


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        ([5, 264], {}, "264 is outside"),
        ([-1], {}, "-1 is outside"),
        ([1.5], {}, "token ids"),
        ("\ud800", {}, "surrogate"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"max_token": 3}, "Did you mean 'max_tokens'"),
        ("a", {"stop": ""}, "stop"),
    ],
)
def test_mistakes_are_named(llm, prompt, options, named):
    with pytest.raises(InputError, match=named):
        llm.generate(prompt, **options)


def test_a_prompt_past_the_kv_budget_says_what_to_change(llama):
    with LLM(llama, kv_cache_memory="16KiB", **SMALL_STEPS) as llm:
        with pytest.raises(InputError, match="more ranks"):
            llm.generate(random_tokens(40), max_tokens=1)
        with pytest.raises(InputError, match="Item 1 of the list: 40 prompt tokens"):
            llm.generate([PROMPT, random_tokens(40)], max_tokens=1)
        assert llm.generate(PROMPT, max_tokens=4).token_ids == expected_greedy(llama, PROMPT, 4)


def test_running_out_of_memory_in_a_step_says_what_to_change(llama, monkeypatch):
    with LLM(llama, **SMALL_STEPS) as llm:
        monkeypatch.setattr(Decoder, "forward", lambda *_: torch.empty(2**50))
        with pytest.raises(RingError, match="Lower --chunk-size"):
            llm.generate(PROMPT)


def script(folder):
    """As a user would write it for torchrun."""
    with LLM(folder, **SMALL_STEPS) as first, LLM(folder, **SMALL_STEPS) as second:
        with pytest.raises(InputError, match="empty"):
            first.generate([])
        abandoned = first.stream("Once", max_tokens=50, ignore_eos=True)
        next(abandoned)
        sampled = second.generate(PROMPT, temperature=1.0, max_tokens=9)
        chat = first.chat([{"role": "user", "content": "Hi"}], max_tokens=5)
        return (
            sampled,
            chat,
            first.generate(["a", PROMPT], max_tokens=3),
            list(first.stream("Once", max_tokens=9)),
            first.generate(PROMPT, max_tokens=5).token_ids,
        )


def test_every_rank_of_a_script_gets_the_same_results(chatty):
    assert agreed(3, script, chatty)[-1] == expected_greedy(chatty, PROMPT, 5)


def open_own_copy(folder, copies):
    if dist.get_rank() == 1:
        shutil.copytree(folder, copies, ignore=shutil.ignore_patterns("*.safetensors"))
    from ringattn.config import checkpoint

    original = checkpoint.Checkpoint.__init__
    if dist.get_rank() == 1:  # as if this rank's host had another disk
        checkpoint.Checkpoint.__init__ = lambda self, *_: original(self, copies)
    with pytest.raises(InputError) as caught:
        LLM(folder)
    return str(caught.value)


def test_a_file_missing_on_one_rank_is_reported_on_all(llama, tmp_path):
    message = agreed(3, open_own_copy, llama, str(tmp_path / "copy"))
    assert "On rank 1" in message and "model.safetensors" in message


def follow_up(folder):
    with LLM(folder, **SMALL_STEPS | {"query_threshold": 8}) as llm:
        document = random_tokens(200)
        llm.generate(document, max_tokens=1)
        before = llm.reports()
        out = llm.generate(document + PROMPT[:6], max_tokens=5)
        return before, llm.reports(), out


def test_kv_stays_sharded_and_a_follow_up_sends_none(llama):
    before, after, out = on_ranks(4, follow_up, llama)[0]
    assert [report.kv_tokens for report in before] == [50] * 4
    assert [r.kv_bytes_sent for r in after] == [r.kv_bytes_sent for r in before] != [0] * 4
    assert (out.cached_tokens, out.token_ids) == (
        200,
        expected_greedy(llama, random_tokens(200) + PROMPT[:6], 5),
    )


def test_many_threads_share_their_steps_and_one_thread_runs_them(llama, monkeypatch):
    runners, step, ready = [], EngineCore.step, threading.Barrier(6)

    def counted(core):
        runners.append(threading.current_thread())
        return step(core)

    def answer(seed):
        ready.wait()
        return llm.generate(random_tokens(3, seed), max_tokens=60, ignore_eos=True).token_ids

    monkeypatch.setattr(EngineCore, "step", counted)
    with LLM(llama, **SMALL_STEPS) as llm, ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(answer, range(6)))
    assert answers == [expected_greedy(llama, random_tokens(3, seed), 60) for seed in range(6)]
    assert len(set(runners)) == 1 and len(runners) < 6 * 60 / 2


def test_ranks_of_its_own_serve_several_threads(llama):
    threads = torch.get_num_threads()
    prompts = [random_tokens(30 + seed, seed) for seed in range(4)]
    with LLM(llama, ranks=2, **SMALL_STEPS) as llm, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda p: llm.generate(p, max_tokens=6, ignore_eos=True).token_ids, prompts))
        assert len(llm.reports()) == 2
    assert answers == [expected_greedy(llama, prompt, 6) for prompt in prompts]
    assert torch.get_num_threads() == threads
    with pytest.raises(RingError, match="closed"):
        llm.generate(PROMPT)
