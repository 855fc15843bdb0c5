"""The batched sampler."""

from collections import Counter
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from ringattn.engine.sampler import SamplerRow, Sampling
from ringattn.tokenizer.token_ids import TokenIds
from tests.helpers.engines import TOKEN_BYTES, Stepper, open_engine, request
from tests.helpers.tiny import oracle, random_tokens


def row(uniform, sampling, **fields):
    return SamplerRow(request([5], sampling=sampling, **fields), [], uniform)


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
    ],
)
def test_samples_follow_the_distribution(options, shares):
    logits, random = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().repeat(4000, 1), Random(0)
    rows = [row(1 - random.random(), {"temperature": 1.0} | options) for _ in logits]
    counts = Counter(draw.token for draw in Sampling(logits, rows).results())
    assert [counts[token] / 4000 for token in range(4)] == approx(shares, abs=0.025)


ROWS = st.builds(
    row,
    st.floats(1e-9, 1),
    st.fixed_dictionaries(
        {
            "temperature": st.sampled_from([0, 0.3, 2]),
            "top_k": st.sampled_from([0, 1, 7, 10**9]),
            "top_p": st.sampled_from([1, 0.9, 1e-9]),
        }
    ),
    top_logprobs=st.sampled_from([None, 0, 3, 20]),
)


@given(st.lists(ROWS, min_size=1, max_size=6))
def test_a_row_does_not_depend_on_its_batch(rows):
    logits = torch.randn(len(rows), 50, generator=torch.Generator().manual_seed(0))
    alone = [Sampling(logits[n : n + 1], [one]).results()[0] for n, one in enumerate(rows)]
    assert Sampling(logits, rows).results() == alone


def test_a_processor_steers_the_token_but_not_its_score():
    logits = torch.tensor([[0.1, 0.6, 0.3]]).log()
    banning = row(1, {}, top_logprobs=1, logits_processors=(lambda _, x: x[1:2].fill_(-torch.inf),))
    ((token, (logprob, top), _),) = Sampling(logits.clone(), [banning]).results()
    assert (token, logprob, top) == (2, approx(logits[0, 2].item()), [(1, approx(logits[0, 1].item()))])


def test_the_repetition_penalty_is_that_of_transformers(llama):
    prompt, penalties = random_tokens(60), (1.0, 1.3, 0.7, 5.0)
    with open_engine(llama, kv_cache_memory=TOKEN_BYTES * 110) as engine:  # so that some give way and resume
        stepper = Stepper(engine)
        halves = TokenIds.of(prompt[:30], prompt[30:])
        outputs = [stepper.add(halves, 30, {"repetition_penalty": penalty}) for penalty in penalties]
        stepper.finish()
    options = {"do_sample": False, "max_new_tokens": 30, "eos_token_id": 10**6, "pad_token_id": 0}
    expected = [
        oracle(llama).generate(torch.tensor([prompt]), repetition_penalty=penalty, **options)[0, 60:].tolist()
        for penalty in penalties
    ]
    assert [output.token_ids for output in outputs] == expected and len(set(map(tuple, expected))) == 4
