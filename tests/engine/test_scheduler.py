"""Who runs when, who gives way, and what that costs."""

import tracemalloc
from random import Random

import pytest
from pytest import approx

from ringattn import LLM, InputError
from ringattn.attention.chunking import Chunking
from ringattn.engine.kv_manager import KVCacheManager
from ringattn.engine.prompt_lookup import Drafting
from ringattn.engine.scheduler import Scheduler
from ringattn.engine.sequence import Sequence
from ringattn.tokenizer.token_ids import TokenIds, as_tokens
from tests.helpers.costs import LineCounter
from tests.helpers.engines import TOKEN_BYTES, Stepper, logprobs, open_engine, request
from tests.helpers.ranks import agreed, on_ranks
from tests.helpers.tiny import SMALL_STEPS, expected_greedy, expected_scores, make_model, random_tokens

DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}}


def test_decodes_run_as_one_batch(llama):
    with open_engine(llama) as engine:
        stepper = Stepper(engine)
        for token in range(3, 11):
            stepper.add([token], 20)
        assert stepper.finish() == 20


def test_short_requests_pass_a_long_prefill_and_never_starve_it(llama):
    with open_engine(llama) as engine:
        stepper = Stepper(engine)
        long = stepper.add(random_tokens(400), 1)
        stepper.step()
        short = stepper.add([5, 6], 1)
        assert stepper.until(lambda: short.finish_reason) <= 2
        seeds = iter(range(1, 10**6))

        def flood():
            for seed in (next(seeds), next(seeds)):
                stepper.add(random_tokens(Random(seed).choice([2, 20]), seed), 3)
            return long.finish_reason

        stepper.until(flood)
        assert long.token_ids == expected_greedy(llama, random_tokens(400), 1)


def crowded(folder, prompts, options):
    """The answers need three times the cache."""
    with LLM(folder, **SMALL_STEPS | options) as llm:
        return [out.token_ids for out in llm.generate(prompts, max_tokens=40, ignore_eos=True)]


@pytest.mark.parametrize(
    ("ranks", "caching", "settings"),
    [(1, True, {}), (3, True, {}), (2, False, {}), (2, True, DYNAMIC | {"max_position_embeddings": 16})],
)
def test_the_youngest_gives_way_and_resumes_with_the_same_answer(tmp_path, ranks, caching, settings):
    folder, prompts = make_model(tmp_path, **settings), [random_tokens(5 + 7 * n, n // 2) for n in range(5)]
    options = {"kv_cache_memory": TOKEN_BYTES * 96 // ranks, "enable_prefix_caching": caching}
    assert agreed(ranks, crowded, folder, prompts, options) == [
        expected_greedy(folder, p, 40) for p in prompts
    ]


def test_the_oldest_never_gives_way_and_a_seed_survives_it(llama):
    sampling = {"temperature": 1.0, "seed": 4}
    with open_engine(llama, kv_cache_memory=TOKEN_BYTES * 50) as engine:
        stepper = Stepper(engine)
        alone = stepper.add([8], 40, sampling)
        stepper.finish()
        engine.reset_prefix_cache()
        old, young = stepper.add([7], 40), stepper.add([8], 40, sampling)
        assert stepper.until(lambda: old.finish_reason) == 40 > len(young.token_ids)
        stepper.finish()
        assert young.token_ids == alone.token_ids


def test_a_prompt_that_gives_way_is_scored_once(llama):
    prompt = random_tokens(60, 1)
    with open_engine(llama, kv_cache_memory=TOKEN_BYTES * 64) as engine:
        stepper = Stepper(engine)
        stepper.add([7], 30)
        scored = stepper.add(prompt, 0, score_from=1)
        stepper.until(lambda: scored.prompt_scores)
        engine.core.scheduler.admission.preempt(list(engine.core.scheduler.admission.running)[-1])
        stepper.finish()
    assert logprobs(scored) == approx(expected_scores(llama, prompt), abs=1e-3)


def test_an_answer_takes_what_room_documents_leave(llama):
    with LLM(llama, kv_cache_memory=TOKEN_BYTES * 120, **SMALL_STEPS) as llm:
        whole = llm.generate([5, 6], max_tokens=99, ignore_eos=True).token_ids
        llm.add_document(random_tokens(80))
        out = llm.generate([5, 6], max_tokens=99, ignore_eos=True)
    assert (out.finish_reason, out.token_ids) == ("length", whole[:39])


def test_a_document_waits_for_the_older_answers_that_it_would_cut_short(llama):
    with open_engine(llama, kv_cache_memory=TOKEN_BYTES * 120, query_threshold=128) as engine:
        stepper = Stepper(engine)
        answers = [stepper.add([5, token], 70) for token in (6, 7)]  # the second gives way, and waits
        stepper.step()
        # Either fits beside an answer, but not both.
        documents = [stepper.add(random_tokens(40, seed), 0, pins=True) for seed in (1, 2)]
        stepper.finish()
    assert [answer.token_ids for answer in answers] == [expected_greedy(llama, [5, t], 70) for t in (6, 7)]
    assert all(document.finish_reason for document in documents) and not stepper.errors


def test_a_waiting_document_holds_nobody_up_and_one_that_fits_does_not_wait(llama):
    # With this threshold no prefill is long, so the clock does not decide what runs.
    with open_engine(llama, kv_cache_memory=TOKEN_BYTES * 120, query_threshold=128) as engine:
        stepper = Stepper(engine)
        answer = stepper.add([5, 6], 60)
        large, small = (stepper.add(random_tokens(length, length), 0, pins=True) for length in (80, 20))
        later = stepper.add([7], 3)
        stepper.until(lambda: small.finish_reason and later.finish_reason)
        assert not answer.finish_reason and not large.stats.prefilled_tokens


def test_loading_a_document_cuts_no_answer_short(chatty, tmp_path):
    with LLM(chatty, kv_cache_memory=TOKEN_BYTES * 120, **SMALL_STEPS) as llm:
        document = llm.add_document(random_tokens(80))
        llm.save_document(document, tmp_path / "saved")
        llm.delete_document(document)
        whole = llm.generate([5, 6], max_tokens=90, ignore_eos=True).text
        pieces = llm.stream([5, 6], max_tokens=90, ignore_eos=True)
        first = next(pieces)
        with pytest.raises(InputError, match="once they have ended"):
            llm.load_document(tmp_path / "saved")
        assert first + "".join(pieces) == whole
        assert llm.load_document(tmp_path / "saved").tokens == 80


@pytest.mark.parametrize("caching", [True, False])
def test_an_answer_without_a_limit_reserves_nothing(tmp_path, caching):
    folder = make_model(tmp_path, max_position_embeddings=256, **DYNAMIC)
    with open_engine(folder, kv_cache_memory=TOKEN_BYTES * 400, enable_prefix_caching=caching) as engine:
        stepper = Stepper(engine)
        if caching:
            stepper.add(random_tokens(141), 0, pins=True)
            stepper.finish()
        answers = [stepper.add([5, token], engine.core.longest_sequence - 2) for token in (6, 7)]
        assert stepper.until(lambda: all(len(answer.token_ids) >= 5 for answer in answers)) <= 6


def test_what_cannot_fit_beside_the_documents_is_refused_at_once_and_holds_nobody_up(llama):
    document = random_tokens(80)
    with open_engine(llama, kv_cache_memory=TOKEN_BYTES * 140) as engine:
        stepper = Stepper(engine)
        stepper.add(document, 0, pins=True)
        stepper.finish()
        running = stepper.add([5], 40)
        stepper.step()
        with pytest.raises(InputError, match="beside 1 document"):
            stepper.add(random_tokens(70, 1))
        small = stepper.add([*document, 6], 2)  # longer, but it shares the document's pages
        stepper.until(lambda: small.finish_reason)
        assert not running.finish_reason and not stepper.errors


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("limit", [{"max_num_seqs": 4}, {"kv_cache_memory": TOKEN_BYTES * 60}])
def test_calls_share_the_batch(llama, limit, caching):
    with open_engine(llama, **limit, enable_prefix_caching=caching) as engine:
        stepper = Stepper(engine)
        crowd = [stepper.add([3 + n, 9, 9], 50, call="crowd") for n in range(128)]
        stepper.until(lambda: len(crowd[0].token_ids) == 5)
        other = stepper.add(random_tokens(3, 1), 4)
        assert stepper.until(lambda: other.finish_reason) <= 10 and not crowd[0].finish_reason
        stepper.until(lambda: all(output.finish_reason for output in crowd[:4]))
    assert crowd[3].token_ids == expected_greedy(llama, [6, 9, 9], 50)


def test_without_prefix_caching_a_newcomer_costs_nobody_their_prefill(llama):
    with open_engine(llama, max_num_seqs=2, enable_prefix_caching=False) as engine:
        stepper = Stepper(engine)
        long = [stepper.add(random_tokens(length, length), 1, call="long") for length in (200, 150)]
        stepper.until(lambda: all(output.stats.prefilled_tokens > 50 for output in long))
        newcomer = stepper.add([5], 1)
        progress = []
        while engine.core.busy:
            progress += [(delta.request, delta.stats.prefilled_tokens) for delta in stepper.step()]
    assert len(set(progress)) == len(progress) and newcomer.token_ids  # no step ran old tokens again


@pytest.mark.parametrize("max_num_seqs", [4, 32])
def test_a_call_that_must_wait_for_pages_does_not_slow_an_older_one(llama, max_num_seqs):
    def steps_of_the_older(newcomers):
        with open_engine(llama, kv_cache_memory=TOKEN_BYTES * 500, max_num_seqs=max_num_seqs) as engine:
            stepper = Stepper(engine)
            older = [stepper.add([*random_tokens(260), 3 + n], 9, call="older") for n in range(16)]
            stepper.until(lambda: older[0].token_ids)
            for n in range(newcomers):
                stepper.add([*random_tokens(260, 1), 3 + n], 9, call="newer")
            steps = stepper.until(lambda: all(output.finish_reason for output in older))
            assert stepper.finish() < 100 and not stepper.errors
            return steps

    assert steps_of_the_older(newcomers=8) <= steps_of_the_older(newcomers=0) + 1


def test_small_requests_do_not_starve_a_large_one(llama):
    with open_engine(llama, kv_cache_memory=TOKEN_BYTES * 100) as engine:
        stepper, tokens = Stepper(engine), iter(range(3, 200))
        stepper.add(random_tokens(20, 1), 9)
        large = stepper.add(random_tokens(90), 1)

        def flood():
            stepper.add([next(tokens)] * 3, 20)
            return large.stats.prefilled_tokens

        assert stepper.until(flood) < 30


def test_requests_at_once_prefill_their_prefix_once_and_count_it_exactly(llama):
    document = random_tokens(101)
    with LLM(llama, **SMALL_STEPS | {"block_size": 8}) as llm:
        outs = llm.generate(
            [[*document, 5], [*document, 6], [*document, 5], document[:99]], max_tokens=9, ignore_eos=True
        )
    assert [out.cached_tokens for out in outs] == [0, 101, 101, 98]
    assert outs[1].token_ids == expected_greedy(llama, [*document, 6], 9)


def test_thousands_of_small_documents_leave_other_prompts_reused(llama):
    with LLM(llama, **SMALL_STEPS) as llm:
        for number in range(2100):
            llm.add_document([3 + number // 200, 3 + number % 200])
        prompts = [random_tokens(20, seed) for seed in range(3)]
        llm.generate(prompts, max_tokens=1)
        assert [out.cached_tokens for out in llm.generate(prompts, max_tokens=1)] == [19] * 3


def fill_every_rank(folder):
    with LLM(folder, **SMALL_STEPS, kv_cache_memory=TOKEN_BYTES * 60) as llm:
        llm.generate(random_tokens(180), max_tokens=1)
        documents = [
            llm.add_document(random_tokens(length)) for length in (6, 38)
        ]  # these end within a zigzag
        documents += [llm.add_document([3 + n, 4]) for n in range(9)]
        prompt = random_tokens(38) + random_tokens(124, 1)
        out = llm.generate(prompt, max_tokens=1)
        return out.cached_tokens, out.token_ids, [report.kv_tokens for report in llm.reports()]


def test_a_prompt_fits_whenever_the_pages_of_all_ranks_suffice(llama):
    expected = expected_greedy(llama, random_tokens(38) + random_tokens(124, 1), 1)
    assert agreed(3, fill_every_rank, llama) == (38, expected, [60] * 3)


def score_the_end(folder, tokens):
    with open_engine(folder, dtype="bfloat16") as engine:
        return engine and [logprobs(engine.score(tokens, first)) for first in (47, 1)]


def test_ranks_without_a_row_to_score_take_part(llama):
    end, whole = on_ranks(3, score_the_end, llama, random_tokens(51))[0]
    assert end == approx(whole[46:], abs=0.1)


def test_decode_after_300_turns_costs_what_it_does_cold(llama):
    def decode_lines(engine, chat):
        deltas = engine.stream([request(chat, 5)])
        next(delta for delta in deltas if delta.token_ids)
        with LineCounter() as counter:
            next(deltas)
        return counter.lines

    with open_engine(llama, block_size=4, query_threshold=16) as engine:
        chat = []
        for turn in range(300):
            chat += random_tokens(9, turn)
            chat += engine.generate(chat, max_tokens=2, ignore_eos=True).token_ids
        warm = decode_lines(engine, chat)
        engine.reset_prefix_cache()
        assert warm == approx(decode_lines(engine, chat), rel=0.02)


class Unexecuted:
    """A scheduler alone, whose steps nobody runs, so that prompts may be very long."""

    def __init__(self, ranks, pages_per_rank):
        chunking = Chunking(ranks, 64, 8192, 1024)
        self.scheduler = Scheduler(
            KVCacheManager(chunking, pages_per_rank, True), chunking, 32, Drafting(7, 32)
        )

    def add(self, prompt, call):
        sequence = Sequence(request(prompt, 2, call=call), 2, 0)
        self.scheduler.admission.waiting.add(sequence)
        return sequence

    def step(self):
        schedule = self.scheduler.schedule()
        if schedule:
            self.scheduler.record(schedule, 1.0)
            for sequence in [advance.sequence for advance in schedule.advances if advance.samples]:
                sequence.generated.append(0)
                if len(sequence.generated) == sequence.max_tokens:
                    self.scheduler.remove(sequence, finished=True)
        return schedule


def test_128_questions_on_a_million_tokens_cost_what_their_new_tokens_do():
    document, engine = as_tokens(Random(0).choices(range(999), k=1_000_000)), Unexecuted(8, 2100)
    tracemalloc.start()
    sequences = [engine.add(TokenIds.of(document, [1000 + n] * 9), "one call") for n in range(128)]
    engine.step()
    with LineCounter() as while_they_wait:
        engine.step()
    computed = 0
    while schedule := engine.step():
        computed += sum(len(append.tokens) for append in schedule.batch.appends)
        assert sum(len(append.own_pages) for append in schedule.batch.appends) < 4 * 16_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [1_000_000] * 127
    assert computed < 1_000_000 and while_they_wait.lines < 500 and peak < 5 * document.nbytes


def test_scheduling_a_chunk_costs_the_same_after_ten_million_tokens():
    engine, lines = Unexecuted(1, 160_000), []
    engine.add(TokenIds.of([7] * 10_000_000), "call")
    for _ in range(1200):
        with LineCounter() as counter:
            engine.step()
        lines.append(counter.lines)
    assert max(lines[2:]) < 1.1 * min(lines[2:])


def test_no_rank_gets_more_than_its_chunk_when_pages_lie_unevenly():
    engine = Unexecuted(4, 1000)
    allocator = engine.scheduler._kv.allocator
    allocator.allocate([0, 1, 2] * 990)
    engine.add(TokenIds.of([7] * 60_000), "call")
    while schedule := engine.step():
        ((_, table, new, _),) = schedule.advances
        assert allocator.by_rank(table.pages[new.start // 64 : -(-new.stop // 64)]).max() <= 129
