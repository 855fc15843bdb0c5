"""What a benchmark has every rank do, apart from requests."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringattn.attention.backends.contract import reference
from ringattn.attention.layout import Layout, one_chunk, zigzag
from ringattn.attention.plans import Hop, plan_whole
from ringattn.attention.ring import fetch_from
from ringattn.attention.work_list import Entries, Readers, WorkList, build_work_list
from ringattn.distributed import devices
from ringattn.engine.model_runner import ModelRunner
from ringattn.kv_cache.pool import empty_pages
from ringattn.ops.transfer import upload


def self_test(runner: ModelRunner) -> float:
    """The largest error against plain attention, of KV that rotates and of queries that move."""
    ring, size = runner.ring, runner.pool.shape.page_size
    rank, ranks, scale = ring.transport.rank, ring.transport.size, runner.sizing.arch.head_dim**-0.5
    blocks = ranks * -(-101 // size)
    length = blocks * size
    q, kv = (x.to(runner.device) for x in _random(runner, length, torch.device("cpu")))  # alike on all ranks
    kv = ring.encoding.encode(kv)
    k, v = ring.encoding.decode(kv).unbind(1)
    expected, _ = reference(q, k, v, True, scale)

    layout = Layout(length, size, ranks, np.array(zigzag(blocks, [0] * ranks)))
    mine, own_blocks = layout.positions(rank), layout.blocks[rank]
    rotated = _attend(runner, q[mine], kv[mine], plan_whole(layout, rank, 64))

    pool = empty_pages(len(own_blocks), runner.pool.shape, ring.encoding, runner.device)
    pool.copy_(kv[mine].view(pool.shape))
    readers = Readers([range(length - 3, length)], [0], size)
    entries = Entries(np.zeros_like(own_blocks), own_blocks, np.arange(len(own_blocks)))
    work = WorkList(
        *upload(build_work_list(readers, entries, None, runner.kernels.paged.split), runner.device)
    )
    moved = ring.join(runner.kernels.paged.attend(q[-3:], pool, work, None, scale), q.dtype)
    return float(torch.cat((rotated - expected[mine], moved - expected[-3:])).abs().max())


def link(runner: ModelRunner) -> dict[str, float]:
    """Bytes a second to the next rank while all ranks send, and the seconds of decode's small all-gather."""
    transport = runner.ring.transport
    parcel = torch.zeros(2, 2**24, dtype=torch.uint8, device=runner.device)
    passing = _median_seconds(runner, lambda: transport.pass_on(*parcel)(), 5)
    gathering = _median_seconds(runner, lambda: transport.all_gather(parcel[0, :4096]), 51)
    return {"bytes_per_s": parcel[0].nbytes / passing, "all_gather_s": gathering}


def attention(runner: ModelRunner, length: int) -> float:
    """Seconds for one layer's causal attention over `length` random tokens."""
    transport = runner.ring.transport
    layout = one_chunk(length, transport.size)
    q, kv = _random(runner, layout.size(transport.rank), runner.device)
    kv = runner.ring.encoding.encode(kv)
    plan = plan_whole(layout, transport.rank, runner.sizing.parcel)
    with runner.begin_step():  # every wait must lie within a step, since a rank's work is their difference
        transport.all_gather(q.new_zeros(1)).cpu()  # all start together
        started = time.perf_counter()
        _attend(runner, q, kv, plan)
    runner.end_step()
    return time.perf_counter() - started


def begin(runner: ModelRunner) -> list[str]:
    """Starts to time waits, and forgets the peak of memory. Returns the device and its memory's name."""
    runner.mesh.ring.timed = runner.mesh.tensor.timed = True
    devices.reset_peak_memory(runner.device)
    return [devices.describe(runner.device), devices.memory_pool(runner.device)]


def _random(runner: ModelRunner, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    arch, generator = runner.sizing.local, torch.Generator(device).manual_seed(0)
    q, kv = (
        torch.randn(tokens, *heads, arch.head_dim, generator=generator, device=device, dtype=runner.dtype)
        for heads in ((arch.heads,), (2, arch.kv_heads))
    )
    return q, kv


def _attend(runner: ModelRunner, q: Tensor, kv: Tensor, plan: list[Hop]) -> Tensor:
    return runner.ring.attend(q, plan, fetch_from(kv), q.shape[2] ** -0.5)


def _median_seconds(runner: ModelRunner, work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        devices.synchronize(runner.device)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


BY_NAME: dict[str, Callable[..., Any]] = {
    "self_test": self_test,
    "link": link,
    "attention": attention,
    "begin": begin,
}
