"""Whole steps as graphs, on a stand-in that replays the same operations on the same memory."""

from dataclasses import replace

import pytest
import torch

from ringattn.attention.backends import paged_choice
from ringattn.attention.work_list import WorkList
from ringattn.distributed.transport import Transport
from ringattn.ops.pointwise import Pointwise
from tests.helpers import standins
from tests.helpers.engines import TOKEN_BYTES, logprobs, open_engine, request
from tests.helpers.ranks import on_ranks
from tests.helpers.tiny import expected_greedy, expected_scores, make_model, random_tokens

PROMPTS = [random_tokens(43), [*random_tokens(43), 7], random_tokens(20), [9], random_tokens(6, 1)]


def run_with_graphs(folder, options, failing_rank=None):
    """A kernel call and a collective are each one recorded operation, as on CUDA."""
    patch, load = pytest.MonkeyPatch(), paged_choice._load
    graphs = standins.install_graphs(patch)

    def capturable(*args):
        kernel = load(*args)
        attend = standins.recorded(
            lambda q, pool, window, scale, *work: kernel.attend(q, pool, WorkList(*work), window, scale)
        )
        return replace(
            kernel, attend=lambda q, pool, work, *rest: attend(q, pool, *rest, *work), capturable=True
        )

    patch.setattr("ringattn.engine.startup.pointwise_for", lambda *_: Pointwise())
    patch.setattr(paged_choice, "_load", capturable)
    for name in ("all_gather", "all_reduce"):
        patch.setattr(Transport, name, standins.recorded(getattr(Transport, name)))
    patch.setattr("ringattn.engine.model_runner.ModelRunner._can_capture", lambda runner: True)
    if torch.distributed.get_rank() == failing_rank:
        patch.setattr(standins.Graph, "replay", standins.replay_wrongly(standins.Graph.replay))
    with open_engine(folder, max_num_seqs=6, **options) as engine:
        if engine:
            answers = [output.token_ids for output in engine.run([request(prompt, 9) for prompt in PROMPTS])]
            return answers, logprobs(engine.score(PROMPTS[2])), [graph.replays for graph in graphs]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    sliding = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    return make_model(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=16, **sliding)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {}),
        (3, {}),
        (4, {"tensor_parallel": 2}),
        (2, {"kv_offload": True, "kv_cache_memory": TOKEN_BYTES * 30, "kv_offload_memory": "1MiB"}),
    ],
)
def test_steps_of_few_tokens_replay_one_graph(windowed, ranks, options):
    answers, scores, replays = on_ranks(ranks, run_with_graphs, windowed, options)[0]
    assert answers == [expected_greedy(windowed, prompt, 9) for prompt in PROMPTS]
    assert scores == pytest.approx(expected_scores(windowed, PROMPTS[2]), abs=1e-3)
    assert len(replays) == 4 and sum(replays) > len(replays) + (0 if "kv_offload" in options else 8)


def test_a_graph_that_is_wrong_on_one_rank_is_used_on_none(windowed):
    answers, _, replays = on_ranks(2, run_with_graphs, windowed, {}, 1)[0]
    assert answers == [expected_greedy(windowed, prompt, 9) for prompt in PROMPTS] and replays == [1]
