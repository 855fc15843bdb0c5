"""Who runs when, and a soak."""

from random import Random

from tiny import SMALL_STEPS, random_tokens

from ringattn import LLM
from ringattn.request import Request
from ringattn.settings import SamplingOptions


def submit(llm, prompt, **sampling):
    request = Request(llm.team.spec, prompt, SamplingOptions(ignore_eos=True, **sampling))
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
        assert long.finish_reason == "length"


def test_a_long_answer_outgrows_its_first_room(llama, monkeypatch):
    with LLM(llama, **SMALL_STEPS) as llm:
        whole = llm.generate([5, 6, 7], max_tokens=60, ignore_eos=True).token_ids
        llm.reset_prefix_cache()
        monkeypatch.setattr("ringattn.scheduler._ANSWER_ROOM", 4)
        assert llm.generate([5, 6, 7], max_tokens=60, ignore_eos=True).token_ids == whole
