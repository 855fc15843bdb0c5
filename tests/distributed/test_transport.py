"""Tensors between real ranks, through shared memory and through gloo."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ringattn.distributed.groups import launched_membership
from ringattn.distributed.shared_memory import SLOT_BYTES
from ringattn.distributed.transport import Transport
from ringattn.errors import PeerError
from tests.helpers.engines import open_engine
from tests.helpers.ranks import on_ranks


def connect(seconds=60):
    return Transport.connect(launched_membership(), False, timedelta(seconds=seconds))


def exchange(rank_elsewhere):
    if torch.distributed.get_rank() == rank_elsewhere:
        pytest.MonkeyPatch().setattr(os, "mkfifo", lambda path: os.stat("/another/host"))
    transport, results = connect(), []
    sizes = [1, 7, SLOT_BYTES // 4, SLOT_BYTES // 4 + 1] * 2 + [5] * 200
    for turn, size in enumerate(sizes):
        values = torch.arange(size) % 50 + 100.0 * torch.arange(transport.size)[:, None] + turn
        own = values[transport.rank]
        results += [(transport.all_gather(own), values), (transport.all_reduce(own.clone()), values.sum(0))]
    assert all(torch.equal(*pair) for pair in results)  # later exchanges must not change them
    names = [
        line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "shm/ringattn" in line
    ]
    return transport._shared is not None, any(Path(name).parent.exists() for name in names)


@pytest.mark.parametrize(("rank_elsewhere", "shared"), [(None, True), (2, False)])
def test_collectives_are_right_either_way_and_leave_no_file(rank_elsewhere, shared):
    assert on_ranks(3, exchange, rank_elsewhere) == [(shared, False)] * 3


def lose_a_rank(closes):
    transport = connect(seconds=3)
    if transport.rank == 0:
        with pytest.raises(PeerError) as raised:
            transport.all_reduce(torch.ones(3))
        return raised.value.message
    transport.close() if closes else time.sleep(3.5)


@pytest.mark.parametrize(("closes", "message"), [(True, "has ended"), (False, "in time")])
def test_no_rank_waits_for_ever(closes, message):
    assert message in on_ranks(2, lose_a_rank, closes)[0]


def decode_flops(folder):
    pytest.MonkeyPatch().setattr("ringattn.ops.linear.has_onednn", lambda dtype: False)
    with FlopCounterMode(display=False) as counter, open_engine(folder) as engine:
        if engine:
            engine.generate([5], max_tokens=4, ignore_eos=True)
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_decode_splits_the_mlp_and_the_head_over_the_ring(llama):
    attention, split = 2 * 64 * (128 + 64), 2 * 3 * 64 * 96 + 64 * 264  # weights
    flops = on_ranks(3, decode_flops, llama)
    assert sum(flops) == 4 * 2 * (3 * attention + split) and max(flops) < 1.1 * min(flops)
