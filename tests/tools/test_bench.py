import json
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from ringattn.config.tools import BenchOptions
from ringattn.distributed.devices import core_count
from ringattn.engine import probes
from ringattn.ops import pointwise
from ringattn.tools.bench.measure import Measurer
from tests.helpers.engines import open_engine
from tests.helpers.processes import ENVIRONMENT, ROOT, run
from tests.helpers.ranks import on_ranks
from tests.helpers.tiny import random_tokens

SMALL = [
    "--dtype=float32",
    "--device=cpu",
    "--block-size=4",
    "--chunk-size=16",
    "--new-tokens=3",
    "--repeats=2",
]


def test_a_sweep_under_torchrun(llama, tmp_path):
    done = run("bench", "--model", llama, *SMALL, "--lengths=99", "--output", tmp_path, torchrun=3)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "bench.json").read_text())
    rows = {(row["measure"], row["ranks"]): row for row in results["rows"]}
    assert len(rows) == 12 and all(len(row["all_seconds"]) == 2 for row in rows.values())
    assert rows["prefill", 2]["kv_bytes_sent"] > 0 == rows["follow-up", 2]["kv_bytes_sent"]
    assert rows["decode", 2]["partial_bytes_sent"] > 0 == rows["decode", 1]["partial_bytes_sent"]
    assert (
        (rows["prefill", 3]["efficiency"] is None) == ("oversubscribed" in done.stdout) == (core_count() < 3)
    )
    assert all(1 <= row["slowest_over_mean"] <= row["ranks"] for row in rows.values())
    assert [bool(ring["link"]) for ring in results["rings"]] == [False, True, True]
    assert results["complete"] and results["versions"]["torch"] and (tmp_path / "bench.png").exists()


def work_beside_a_late_rank(model):
    if dist.get_rank():
        probes.plan_whole = lambda *args, plan=probes.plan_whole: (time.sleep(0.3), plan(*args))[1]
    with open_engine(model) as engine:
        if engine:
            measurer = Measurer(engine, BenchOptions(repeats=1, warmup=0), random_tokens(40))
            return measurer.row("attention", None)["slowest_over_mean"]


def test_waiting_for_a_late_rank_is_no_negative_work(llama):
    assert 1 <= on_ranks(2, work_beside_a_late_rank, llama)[0] <= 2


def test_weak_scaling_with_a_trace(cli, llama, tmp_path):
    args = ["bench", "--model", llama, *SMALL, "--ranks=2", "--scaling=weak", "--measure=prefill", "--trace"]
    assert cli(*args, "--lengths=40", "--output", tmp_path)[0] == 0
    assert [row["length"] for row in json.loads((tmp_path / "bench.json").read_text())["rows"]] == [40, 80]
    assert len(list(tmp_path.glob("trace-prefill-*"))) == 2
    assert "exists" in cli("bench", "--model", llama, "--output", tmp_path)[2]


def test_a_wrong_ring_is_never_timed(cli, llama, tmp_path, monkeypatch):
    forgetful = pointwise.Pointwise(merge=lambda *_: None)
    monkeypatch.setattr("ringattn.engine.startup.pointwise_for", lambda *_: forgetful)
    status, out, err = cli("bench", "--model", llama, *SMALL, "--lengths=9", "--output", tmp_path)
    assert (status, out) == (1, "") and "self-test failed" in err


@pytest.mark.parametrize(
    ("flag", "named"),
    [("--lengths=4096", "valid up to"), ("--lengths=8K", "--lengths"), ("--rank-counts=2", "from 1 to 1")],
)
def test_mistakes_are_named(cli, llama, tmp_path, flag, named):
    status, _, err = cli("bench", "--model", llama, flag, "--output", tmp_path)
    assert status == 2 and named in err


def test_flops_are_those_that_torch_counts(llama, monkeypatch):
    monkeypatch.setattr("ringattn.ops.linear.has_onednn", lambda dtype: False)
    with open_engine(llama, block_size=1, query_threshold=0, attention_backend="torch-cpu") as engine:
        with FlopCounterMode(display=False) as counter:
            engine.generate(random_tokens(50), max_tokens=1)
        pairs = 50 * 51 // 2 + 50  # the last layer attends for one token
        products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
        assert engine.core.sizing.flops(range(50)) == products + 4 * 64 * pairs


def test_the_gpu_check_runs_on_cpu(tmp_path):
    args = [sys.executable, "-m", "benchmarks.gpu_check", "--cpu", "--logs", tmp_path]
    done = subprocess.run(args, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0 and "First token at" in done.stdout, done.stdout
