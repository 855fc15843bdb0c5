"""Sparse prefill. With blocks of 4 tokens, positions from 128 on are sparse."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from torch.nn.attention.flex_attention import flex_attention

from ringattn import LLM, InputError
from ringattn.attention import sparse
from ringattn.attention.backends import choice, cpu, flex
from ringattn.attention.backends.contract import OWN_BLOCK, Blocks, reference
from ringattn.attention.chunking import Chunking
from tests.helpers.checks import FAMILIES, mean_error
from tests.helpers.ranks import agreed
from tests.helpers.tiny import SMALL_STEPS, expected_greedy, expected_scores, make_model, random_tokens

SPARSE = SMALL_STEPS | {"block_size": 4, "chunk_size": 16, "sparse": True, "sparse_threshold": 0.1}
PROMPT = random_tokens(403)
CPU = torch.device("cpu")


def run(folder, options):
    with LLM(folder, **options) as llm:
        out = llm.generate(PROMPT, max_tokens=5, ignore_eos=True)
        return llm.score(PROMPT), out.token_ids, out.blocks_kept


@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("llama", 1, {"query_threshold": None}),
        ("ministral", 3, {"kv_offload": True, "kv_cache_memory": "20KiB"}),
        ("qwen3", 4, {"tensor_parallel": 2}),
    ],
)
def test_keeping_everything_is_exact(tmp_path, family, ranks, options):
    mixed = {"layer_types": ["full_attention", "sliding_attention"] * 2, "num_hidden_layers": 4}
    folder = make_model(tmp_path, family, **FAMILIES[family] | (mixed if family == "ministral" else {}))
    scores, answer, kept = agreed(ranks, run, folder, SPARSE | {"sparse_threshold": 0} | options)
    assert scores == approx(expected_scores(folder, PROMPT), abs=1e-3)
    assert (answer, kept) == (expected_greedy(folder, PROMPT, 5), 1)


def test_results_do_not_depend_on_the_ranks(llama):
    scores, answer, kept = run(llama, SPARSE | {"chunk_size": 512, "query_threshold": None})
    exact = expected_scores(llama, PROMPT)
    assert kept < 0.3 and scores[:128] == approx(exact[:128], abs=1e-3) and mean_error(scores, exact) > 0.05
    for ranks in (2, 5):
        assert agreed(ranks, run, llama, SPARSE) == (approx(scores, abs=1e-3), answer, approx(kept))


def test_scores_do_not_depend_on_later_text(llama):
    with LLM(llama, **SPARSE | {"block_size": 16, "sparse_threshold": 0.05}) as llm:
        text = random_tokens(900)
        scores = llm.score(text)
        for cut in (706, 711, 809):  # within a block
            assert llm.score(text[:cut] + random_tokens(900 - cut, 1))[: cut - 1] == approx(
                scores[: cut - 1], abs=1e-3
            )


def test_what_should_be_exact_never_reads_sparse_kv(llama):
    with LLM(llama, **SPARSE) as llm:
        cold = llm.generate(PROMPT[:300], max_tokens=5)
        llm.reset_prefix_cache()
        llm.generate(PROMPT, max_tokens=1)
        short, inner = (llm.generate(PROMPT[:count], max_tokens=5) for count in (150, 300))
        longer = llm.generate(PROMPT + random_tokens(90, 1), max_tokens=1)
    assert (short.cached_tokens, short.blocks_kept, short.token_ids) == (
        128,
        None,
        expected_greedy(llama, PROMPT[:150], 5),
    )
    assert (inner.cached_tokens, inner.token_ids, longer.cached_tokens) == (292, cold.token_ids, 400)


def test_saved_documents_record_it(llama, tmp_path):
    with LLM(llama, **SPARSE) as llm:
        document = llm.add_document(PROMPT)
        llm.save_document(document, tmp_path / "kv")
        answer = llm.generate([5, 6], document=document, max_tokens=5).token_ids
        llm.delete_document(document)
        assert (
            llm.generate([5, 6], document=llm.load_document(tmp_path / "kv"), max_tokens=5).token_ids
            == answer
        )
    with LLM(llama, **SMALL_STEPS) as exact, pytest.raises(InputError, match="sparse_threshold"):
        exact.load_document(tmp_path / "kv")


@given(
    ranks=st.integers(1, 9),
    chunk=st.integers(1, 90),
    threshold=st.integers(0, 300),
    length=st.integers(1, 900),
)
def test_the_same_whole_blocks_are_sparse_on_any_ring(ranks, chunk, threshold, length):
    chunking, position, covered = Chunking(ranks, 4, chunk, threshold, sparse=True), 0, []
    prefill = chunking.prefill(length)
    span = prefill.sparse
    while position < length:
        step = range(position, position := chunking.next_stop(position, prefill))
        assert chunking.rotates(step, prefill) or len(step) <= chunking.batch_tokens
        if step.start in span:
            assert chunking.rotates(step, prefill) and step.start % 4 == step.stop % 4 == 0
            covered += step
    assert covered == list(span) and (not span or length - span.stop > 4)


@settings(max_examples=40)
@given(
    size=st.sampled_from([1, 4, 32]),
    group=st.integers(1, 3),
    sharpness=st.sampled_from([0.0, 0.3, 30.0]),
    gradual=st.booleans(),
    threshold=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_chosen_blocks_and_outliers_count_each_key_once(size, group, sharpness, gradual, threshold):
    torch.manual_seed(size + group)
    own, kv = torch.tensor([14, 15, 21]), torch.randn(22 * size, 2, 2, 16)
    q, summaries = torch.randn(3 * size, 2 * group, 16), sparse.summarize(kv, size)
    blocks = sparse.choose(q, own, summaries[:, 0, 0], threshold, sharpness, gradual)
    selection = sparse.Selection(blocks, own, summaries[:, 1:].flatten(0, 1), cpu.sparse)
    parts = selection.attend(q, kv, [range(len(kv))], sharpness), selection.attend_outliers(q, sharpness)
    weights = torch.stack([lse for _, lse in parts]).softmax(0)[..., None]

    positions, keys = (own[:, None] * size + torch.arange(size)).flatten(), torch.arange(len(kv))
    for head in range(2 * group):
        k, v = kv[:, :, head // group].unbind(1)
        is_outlier = torch.isin(k[:, 0], selection.outliers[:, 0, head // group, 0])
        chosen = (
            blocks.since[head // group].repeat_interleave(size, 0).repeat_interleave(size, 1)
            <= positions[:, None] % size
        )
        seen = (chosen | is_outlier) & (keys <= positions[:, None])
        expected = (q[:, head] @ k.T * sharpness).masked_fill(~seen, -torch.inf).softmax(-1) @ v
        got = sum(out[:, head] * weight[:, head] for (out, _), weight in zip(parts, weights, strict=True))
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)


def as_the_cuda_kernel(q, k, v, block_mask, **options):
    """Uncompiled, FlexAttention asks `mask_mod` everywhere. Its kernel goes by the lists of blocks."""

    def spread(counts, indices):
        listed = torch.zeros_like(indices).scatter(
            -1, indices.long(), (torch.arange(indices.shape[-1]) < counts[..., None]).int()
        )
        return listed.bool().repeat_interleave(size, 2).repeat_interleave(size, 3)

    size = block_mask.BLOCK_SIZE[0]
    assert block_mask.seq_lengths == (q.shape[2], k.shape[2])
    whole, asked = (
        spread(block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
        spread(block_mask.kv_num_blocks, block_mask.kv_indices),
    )
    assert not (whole & asked).any()

    def masked(score, *at):
        return torch.where(whole[at] | (asked[at] & block_mask.mask_mod(*at)), score, -torch.inf)

    return flex_attention(q, k, v, score_mod=masked, **options)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("gradual", [False, True])
def test_both_kernels_match_the_reference(gradual):
    choice.prove_sparse(cpu.sparse, CPU, torch.bfloat16, 6, 2, 16, 16, gradual)
    choice.prove_sparse(flex.load(as_the_cuda_kernel), CPU, torch.float32, 6, 2, 16, 16, gradual)


def test_a_skipped_block_is_never_read():
    q, kv = torch.randn(4, 2, 16), torch.randn(12, 2, 1, 16)
    blocks = Blocks(torch.tensor([[[0, 4, OWN_BLOCK]]]), 4, False)
    expected = reference(q, kv[:, 0], kv[:, 1], False, 0.3, blocks)
    kv[4:8, 1] = torch.nan
    torch.testing.assert_close(cpu.sparse(q, kv[:, 0], kv[:, 1], 0.3, blocks), expected, atol=1e-4, rtol=1e-4)
