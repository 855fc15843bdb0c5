"""A rank's two groups: its tensor group of neighbouring ranks, and the ring across those groups."""

import os
import socket

import torch

from ringattn.distributed.control import FOREVER, Control, Lifeline
from ringattn.distributed.devices import memory_pool, synchronize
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
        self.capturable = use_nccl  # gloo's transfers go through the host, which no CUDA graph can hold
        self.aborted = False
        self._lifeline = None
        if member.size > 1 and use_nccl:
            self._lifeline = Lifeline(member, control.timeout, self._abort)
        elif member.size > 1:  # gloo's transfers end by themselves, so it only listens
            self._lifeline = Lifeline(member, FOREVER, lambda: None)

    @property
    def silent_seconds(self) -> float:
        """Since all ranks last showed a sign of life. Any thread may ask."""
        return self._lifeline.silent_seconds if self._lifeline else 0

    def connect(self, device: torch.device) -> None:
        """NCCL connects, and takes its memory, at the first call of each kind. All ranks call this."""
        for elements in (1, 2**20):  # it has other protocols for small messages
            outgoing, incoming = torch.zeros(2, elements, device=device)
            for transport in (self.ring, self.tensor):
                transport.all_reduce(outgoing)
                transport.all_gather(outgoing)
            if self.ring.size > 1:
                self.ring.pass_on(outgoing, incoming)()
        synchronize(device)
        self.ring.kv_bytes_sent = self.ring.partial_bytes_sent = self.tensor.partial_bytes_sent = 0

    def _abort(self) -> None:
        self.aborted = True
        self.ring.abort()
        self.tensor.abort()

    def close(self) -> None:
        self.ring.close()
        self.tensor.close()
        if self._lifeline:
            self._lifeline.close()
