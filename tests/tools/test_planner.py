"""ringattn plan"""

import json
import shlex

import pytest
from pytest import approx

from ringattn import LLM, InputError
from tests.helpers import shapes


@pytest.fixture
def plan(cli, tmp_path):
    def run(config, *flags):
        (tmp_path / "shape.json").write_text(json.dumps(config))
        status, out, err = cli("plan", "--model", tmp_path / "shape.json", *flags)
        assert status == 0, err
        return json.loads(out) if "--json" in flags else out

    return run


def test_plan_knows_the_textbook_figure(plan):
    figures = plan(
        shapes.LLAMA_8B, "--context=32768", "--dtype=float16", "--ranks=4", "--tensor-parallel=2", "--json"
    )
    assert (figures["kv_bytes_per_token"], figures["kv_bytes"], figures["max_model_len"]) == (
        2**17,
        4 * 2**30,
        2**17,
    )
    assert figures["kv_bytes_per_rank"] == 2**30 and figures["weight_bytes_per_rank"] == approx(
        8.03e9, rel=0.01
    )
    text = plan(shapes.LLAMA_8B, "--context=1000000", "--ranks=8")
    assert "Projection, not a measurement" in text and "Warning" in text and "It fits" in text


def test_plan_finds_the_fewest_gpus(plan):
    alone = plan(shapes.LLAMA_70B, "--json")
    assert not alone["fits"] and alone["fewest"] == {"ranks": 4, "tensor_parallel": 4, "hosts": 1}
    assert shlex.split(alone["command"])[-2:] == ["--tensor-parallel", "4"]
    assert plan(shapes.LLAMA_70B, "--ranks=8", "--tensor-parallel=4", "--json")["fits"]
    assert plan(shapes.LLAMA_70B, "--device-memory=8GiB", "--json")["fewest"] is None
    assert [
        plan(shapes.LLAMA_1M, flag, "--json")["fits"] for flag in ("--ranks=1", "--kv-offload", "--ranks=8")
    ] == [False, True, True]


def test_the_engine_admits_exactly_what_plan_says(cli, llama):
    flags = ["--ranks=2", "--device=cpu", "--block-size=4", "--kv-cache-memory=30KB", "--json"]
    longest = json.loads(cli("plan", "--model", llama, *flags)[1])["longest_context"]
    with LLM(llama, ranks=2, device="cpu", block_size=4, kv_cache_memory="30KB") as llm:
        assert llm.generate([5] * longest, max_tokens=1).prompt_tokens == longest > 100
        with pytest.raises(InputError, match="budget"):
            llm.generate([5] * (longest + 5), max_tokens=1)


def test_plan_sizes_for_the_95th_percentile(cli, chatty, tmp_path):
    for length in range(1, 41):
        (tmp_path / f"{length}.txt").write_text("x" * length, encoding="utf-16")
    for names in ([tmp_path], tmp_path.iterdir()):
        assert json.loads(cli("plan", "--model", chatty, "--json", "--files", *names)[1])["context"] == 38
