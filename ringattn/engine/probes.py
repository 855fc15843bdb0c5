"""What a benchmark has every rank do, apart from requests."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringattn.attention.backends.contract import reference
from ringattn.attention.layout import one_chunk
from ringattn.attention.plans import Plan, Span, plan_in_place, plan_whole
from ringattn.attention.ring import fetch_from
from ringattn.distributed import devices
from ringattn.engine.model_runner import ModelRunner


def self_test(runner: ModelRunner) -> float:
    """The largest error against plain attention, of KV that rotates and of queries that move."""
    transport = runner.ring.transport
    length, scale = 101 * transport.size + 7, runner.sizing.arch.head_dim**-0.5
    layout = one_chunk(length, transport.size)
    q, kv = (x.to(runner.device) for x in _random(runner, length, torch.device("cpu")))  # alike on all ranks
    kv = runner.ring.encoding.encode(kv)
    k, v = runner.ring.encoding.decode(kv).unbind(1)
    expected, _ = reference(q, k, v, True, scale)
    mine = layout.positions(transport.rank)
    rotated = _attend(runner, q[mine], kv[mine], plan_whole(layout, transport.rank, 64))
    last = [([Span(0, layout, length)], range(length - 3, length))]
    moved = _attend(runner, q[-3:], kv[mine], plan_in_place(last, transport.rank, None, 64))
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
    transport.all_gather(q.new_zeros(1)).cpu()  # all start together
    started = time.perf_counter()
    with runner.stepping():
        _attend(runner, q, kv, plan)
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


def _attend(runner: ModelRunner, q: Tensor, kv: Tensor, plan: Plan) -> Tensor:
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
