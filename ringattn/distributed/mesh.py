"""A rank's two groups: its tensor group of neighbouring ranks, and the ring across those groups."""

import os
import socket

import torch

from ringattn.distributed.control import Control, Lifeline
from ringattn.distributed.devices import memory_pool
from ringattn.distributed.groups import Membership
from ringattn.distributed.transport import Transport
from ringattn.errors import InputError


class Mesh:
    def __init__(
        self, member: Membership, control: Control, ways: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        mine = [
            memory_pool(device),
            os.environ.get("NCCL_HOSTID"),
            socket.gethostname(),
            f"{dtype} on {device.type}",
        ]
        ranks = control.all_gather(mine)
        pools, _, hosts, kinds = zip(*ranks, strict=True)
        if len(set(kinds)) > 1:
            raise InputError(
                f"The ranks differ: {' and '.join(sorted(set(kinds)))}. Set --device and --dtype."
            )
        self.ranks_on_device, self.ranks_on_host = pools.count(mine[0]), hosts.count(mine[2])
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        use_nccl = device.type == "cuda" and len(set(map(tuple, ranks))) == member.size

        first = member.rank // ways * ways
        groups = {"ring": range(member.rank % ways, member.size, ways), "tensor": range(first, first + ways)}
        self.ring, self.tensor = (
            Transport.connect(member.among(ranks, name), use_nccl, control.timeout)
            for name, ranks in groups.items()
        )
        self.aborted = False
        self._lifeline = (
            Lifeline(member, control.timeout, self._abort) if use_nccl and member.size > 1 else None
        )

    def _abort(self) -> None:
        self.aborted = True
        self.ring.abort()
        self.tensor.abort()

    def close(self) -> None:
        self.ring.close()
        self.tensor.close()
        if self._lifeline:
            self._lifeline.close()
