"""Who runs when, and a soak."""

from random import Random

from pytest import approx

from ringattn import LLM
from ringattn.config.sampling import SamplingOptions
from ringattn.engine.request import Request
from tests.helpers.ranks import on_ranks
from tests.helpers.tiny import SMALL_STEPS, expected_greedy, random_tokens


def submit(llm, prompt, **sampling):
    request = Request(llm.executor.processor, prompt, SamplingOptions(ignore_eos=True, **sampling))
    llm.scheduler.submit(request)
    return request


def steps_until(llm, condition):
    steps = 0
    while not condition():
        assert steps < 5000
        llm.scheduler.step()
        steps += 1
    return steps


def test_decodes_run_as_one_batch(llama):
    with LLM(llama, **SMALL_STEPS) as llm:
        requests = [submit(llm, [token], max_tokens=20) for token in range(3, 11)]
        assert steps_until(llm, lambda: all(request.finish_reason for request in requests)) == 20


def test_short_requests_pass_a_long_prefill_and_never_starve_it(llama):
    with LLM(llama, **SMALL_STEPS) as llm:
        long = submit(llm, random_tokens(400), max_tokens=1)
        llm.scheduler.step()
        short = submit(llm, [5, 6], max_tokens=1)
        assert steps_until(llm, lambda: short.finish_reason) <= 2
        seeds = iter(range(1, 10**6))

        def flood():
            while len(llm.scheduler.waiting) < 2:
                submit(llm, random_tokens(Random(seed := next(seeds)).choice([2, 20]), seed), max_tokens=3)
            return long.finish_reason

        steps_until(llm, flood)
        assert long.generated == expected_greedy(llama, long.prompt, 1)


def test_a_long_answer_outgrows_its_first_room(llama, monkeypatch):
    with LLM(llama, **SMALL_STEPS) as llm:
        whole = llm.generate([5, 6, 7], max_tokens=60, ignore_eos=True).token_ids
        llm.reset_prefix_cache()
        monkeypatch.setattr("ringattn.engine.scheduler._ANSWER_ROOM", 4)
        assert llm.generate([5, 6, 7], max_tokens=60, ignore_eos=True).token_ids == whole


def test_an_answer_takes_what_room_documents_leave(llama):
    with LLM(llama, kv_cache_memory=512 * 120, **SMALL_STEPS) as llm:
        whole = llm.generate([5, 6], max_tokens=99, ignore_eos=True).token_ids
        llm.add_document(random_tokens(80))
        out = llm.generate([5, 6], max_tokens=99, ignore_eos=True)
    assert out.finish_reason == "length" and 30 < len(out.token_ids) <= 40
    assert out.token_ids == whole[: len(out.token_ids)]


def test_the_number_of_segments_is_bounded(llama, monkeypatch):
    monkeypatch.setattr("ringattn.engine.prefix_cache._MOST_SEGMENTS", 16)
    with LLM(llama, **SMALL_STEPS) as llm:
        for token in range(3, 50):
            llm.generate([token, 5], max_tokens=1)
        assert len(llm.executor.runner.cache.segments) == 16
        assert [llm.generate([token, 5], max_tokens=1).cached_tokens for token in (49, 3)] == [1, 0]


def score_the_end(folder, tokens):
    with LLM(folder, **SMALL_STEPS | {"dtype": "bfloat16"}) as llm:
        return (
            None
            if llm.rank
            else [[s.logprob for s in llm.scored(tokens, first).prompt_scores] for first in (47, 1)]
        )


def test_ranks_without_a_row_to_score_take_part(llama):
    end, whole = on_ranks(3, score_the_end, llama, random_tokens(51))[0]
    assert end == approx(whole[46:], abs=0.1)
