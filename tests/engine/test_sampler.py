"""The batched sampler."""

from collections import Counter
from random import Random

import pytest
import torch
from pytest import approx

from ringattn.config.sampling import SamplingOptions
from ringattn.engine.sampler import sample


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
    ],
)
def test_samples_follow_the_distribution(options, shares):
    logits, random = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), Random(0)
    settings = SamplingOptions(**{"temperature": 1.0} | options)
    counts = Counter(sample(logits, settings, random) for _ in range(4000))
    assert [counts[token] / 4000 for token in range(4)] == approx(shares, abs=0.025)
