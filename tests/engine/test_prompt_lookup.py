"""Drafts from the prompt: they save steps, and change no token."""

from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from ringattn.engine.prompt_lookup import PromptLookup
from ringattn.tokenizer.token_ids import TokenIds
from tests.helpers.engines import Stepper, open_engine
from tests.helpers.ranks import on_ranks
from tests.helpers.tiny import expected_greedy, make_model, random_tokens

PAGES = {"block_size": 16, "chunk_size": 32}
TEXT = random_tokens(70)


def test_a_quotation_earns_longer_drafts():
    lookup, answer, lengths = PromptLookup(TokenIds.of(range(100), [500])), [20, 21], []
    for _ in range(5):
        answer.append(answer[-1] + 1)
        draft = lookup.draft(answer, 7)
        assert draft == list(range(answer[-1] + 1, answer[-1] + 1 + len(draft)))
        answer += draft
        lengths.append(len(draft))
    assert lengths == [1, 3, 7, 7, 7]


def test_it_backs_off_when_drafts_miss():
    random = Random(0)
    prompt, answer, drafts = random.choices(range(8), k=5000), [], []
    lookup = PromptLookup(TokenIds.of(prompt))
    for _ in range(500):  # three equal tokens are always to be found, and say nothing
        answer.append(random.randrange(8))
        drafts.append(bool(lookup.draft(answer, 7)))
    assert any(drafts[:20]) and sum(drafts[100:]) < 10


TOKENS = st.lists(st.integers(0, 2), max_size=30)


@given(head=TOKENS.filter(len), tail=TOKENS, steps=st.lists(st.tuples(TOKENS.filter(len), st.integers(1, 7))))
def test_a_draft_is_what_followed_the_same_tokens_before(head, tail, steps):
    lookup, answer = PromptLookup(TokenIds.of(head, tail)), []
    for new, most in steps:
        answer += new[:4]
        draft, tokens = lookup.draft(answer, most), head + tail + answer
        assert len(draft) <= most and (not draft or bytes(tokens[-3:] + draft) in bytes(tokens + draft[:-1]))


def quoting(answer, logits):
    """Makes the model mostly copy TEXT. It strays at every 13th token, and as the draws fall."""
    if len(answer) % 13 != 12:
        logits[TEXT[len(answer)]] = logits.max() + 4


def answers_and_steps(folder, options):
    samplings = [
        {},
        {"temperature": 1.0, "seed": 1},
        {"temperature": 0.9, "top_p": 0.9, "top_k": 20, "seed": 2},
        {"repetition_penalty": 1.3},
    ]
    with open_engine(folder, **PAGES | options) as engine:
        if not engine:
            return None
        stepper, outputs, steps = Stepper(engine), [], 0
        for batch in ([samplings[0]], [samplings[1]], samplings[2:]):
            outputs += [
                stepper.add(TEXT, 61, each, logits_processors=(quoting,), top_logprobs=0) for each in batch
            ]
            steps += stepper.finish()
        # Its KV comes from the cache, where no rejected token may have stayed.
        outputs.append(stepper.add(TEXT + outputs[0].token_ids, 4, top_logprobs=0))
        stepper.finish()
        assert outputs[-1].stats.cached_tokens >= len(TEXT) + 60 or "rope" in folder
        scores = [score.logprob for output in outputs for score in output.scores]
        return [output.token_ids for output in outputs], scores, steps


@pytest.mark.parametrize(
    ("ranks", "options"), [(1, {}), (3, {}), (4, {"tensor_parallel": 2, "num_speculative_tokens": 31})]
)
def test_tokens_are_the_same_with_and_without_drafts(llama, ranks, options):
    answers, scores, steps = on_ranks(ranks, answers_and_steps, llama, options)[0]
    plain, plain_scores, plain_steps = answers_and_steps(llama, {"num_speculative_tokens": 0})
    assert answers == plain and scores == approx(plain_scores, abs=1e-3) and steps < 0.8 * plain_steps
    assert answers[-1] == expected_greedy(llama, TEXT + answers[0], 4)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_drafts_may_cross_the_length_at_which_rope_changes(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 90}
    length = 90 if kind == "dynamic" else 360
    folder = make_model(tmp_path / "rope", rope_parameters=rope, max_position_embeddings=length)
    (answers, scores, _), (plain, plain_scores, _) = (
        answers_and_steps(folder, {"num_speculative_tokens": count}) for count in (7, 0)
    )
    assert answers == plain and scores == approx(plain_scores, abs=1e-3)


def test_an_answer_ends_within_a_draft(chatty):
    text = list(range(40, 70))

    def copying(answer, logits):
        logits[text[len(answer)]] = torch.finfo().max

    with open_engine(chatty, **PAGES) as engine:
        stepper, decode = Stepper(engine), engine.core.processor.tokenizer.decode
        for count in range(5, 20):
            by_length = stepper.add(text, count, logits_processors=(copying,))
            by_text = stepper.add(text, 25, {"stop": decode([text[count]])}, logits_processors=(copying,))
            stepper.finish()
            assert (by_length.token_ids, by_length.finish_reason) == (text[:count], "length")
            assert (by_text.text, by_text.token_ids) == (decode(text[:count]), text[: count + 1])
