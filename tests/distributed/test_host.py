"""Hosts that limit their processes."""

import os

import pytest

from ringattn import LLM
from ringattn.distributed.cgroups import free_in_cgroups
from tests.helpers.ranks import agreed
from tests.helpers.tiny import SMALL_STEPS, expected_greedy

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, []),
        (
            {"proc/self/cgroup": "0::/\n", f"{V2}/memory.max": "1000\n", f"{V2}/memory.current": "600\n"},
            [400],
        ),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                f"{V2}/job/step/memory.max": "max\n",
                f"{V2}/job/step/memory.current": "5\n",
                f"{V2}/job/memory.max": "1000\n",
                f"{V2}/job/memory.current": "900\n",
                f"{V2}/job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
            },
            [400],
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/hidden\n",
                f"{V1}/memory.limit_in_bytes": "1000\n",
                f"{V1}/memory.usage_in_bytes": "700\n",
                f"{V1}/memory.stat": "total_inactive_file 50\n",
            },
            [350],
        ),
    ],
)
def test_memory_in_use_counts_against_a_groups_limit(tmp_path, files, free):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(free_in_cgroups(tmp_path)) == free


def test_the_default_pool_fits_what_the_group_has_left(cli, chatty, monkeypatch):
    monkeypatch.setattr("ringattn.distributed.devices.free_in_cgroups", lambda: [600 * 2**20])
    status, _, err = cli("generate", "--model", chatty, "--prompt", "a", "--max-tokens", 1, "--device", "cpu")
    size, unit = err.split("KV budget ")[1].split()[:2]
    assert (status, unit) == (0, "MiB") and float(size) <= 300


def answer_without_batch_scheduling(model):
    def refuse(*_):
        raise OSError(22, "Invalid argument")

    os.sched_setscheduler = refuse
    with LLM(model, **SMALL_STEPS) as llm:
        return llm.generate([5, 6], max_tokens=3, ignore_eos=True).token_ids


def test_a_kernel_may_refuse_batch_scheduling(llama):
    assert agreed(2, answer_without_batch_scheduling, llama) == expected_greedy(llama, [5, 6], 3)
