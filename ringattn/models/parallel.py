"""The MLP and the output head, which hold most of the weights, and how the ranks share their work.

A tensor group always splits them, and each of its ranks loads only its slice. The ranks of a ring all hold
that slice, as they prefill different tokens. When they run the same tokens, each multiplies only a part.
"""

from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ringattn.ops.linear import Linear, make_gated, make_linear
from ringattn.ops.pointwise import Pointwise

_ALIGNMENT = 16  # elements. cuBLAS has slower kernels for matrices that begin elsewhere

_Weight = tuple[Tensor, Tensor | None]  # with its bias


class Group(Protocol):
    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> Tensor: ...

    def all_gather(self, tensor: Tensor) -> Tensor: ...


class Groups(NamedTuple):
    tensor: Group
    ring: Group


class Mlp:
    def __init__(self, gate_up: _Weight, down: _Weight, ops: Pointwise, groups: Groups) -> None:
        self._groups, ring = groups, groups.ring

        def over(units: slice, adds_bias: bool) -> Linear:
            weights, biases = (None if x is None else x.unflatten(0, (2, -1))[:, units] for x in gate_up)
            assert weights is not None
            gated = make_gated(weights, biases, ops.swiglu)
            project = make_linear(down[0][:, units], down[1] if adds_bias else None)
            return lambda x: project(gated(x))

        self._whole = self._part = over(slice(None), adds_bias=True)
        if ring.size > 1:
            self._part = over(_ring_parts(down[0].shape[1], ring.size)[ring.rank], adds_bias=ring.rank == 0)

    def __call__(self, x: Tensor, split: bool) -> Tensor:
        update = self._groups.ring.all_reduce(self._part(x)) if split else self._whole(x)
        return self._groups.tensor.all_reduce(update)


class Head:
    def __init__(self, weight: Tensor, vocabulary: int, groups: Groups) -> None:
        """`weight` is this rank's slice, among its tensor group, of the whole `vocabulary`."""
        self._groups, ways = groups, groups.tensor.size
        self._slice_sizes = [b - a for a, b in pairwise(vocabulary * n // ways for n in range(ways + 1))]
        parts = _ring_parts(len(weight), groups.ring.size)
        self._part_sizes = [part.stop - part.start for part in parts]
        self._whole = self._part = make_linear(weight)
        if groups.ring.size > 1:
            self._part = make_linear(weight[parts[groups.ring.rank]])

    def __call__(self, hidden: Tensor, split: bool) -> Tensor:
        """[tokens, vocabulary] in fp32. The tensor group calls this together, and with `split` the ring."""
        ring, tensor = self._groups.ring, self._groups.tensor
        logits = _side_by_side(self._part(hidden), self._part_sizes, ring) if split else self._whole(hidden)
        return _side_by_side(logits, self._slice_sizes, tensor).float()


def _ring_parts(total: int, ranks: int) -> list[slice]:
    unit = _ALIGNMENT if total >= _ALIGNMENT * ranks else 1
    starts = [total // unit * rank // ranks * unit for rank in range(ranks)]
    return [slice(start, stop) for start, stop in pairwise([*starts, total])]


def _side_by_side(columns: Tensor, sizes: list[int], group: Group) -> Tensor:
    """Every rank's columns, of which each has one of these `sizes`."""
    if group.size == 1:
        return columns
    shares = group.all_gather(F.pad(columns, (0, max(sizes) - columns.shape[1])))
    return torch.cat([share[:, :size] for share, size in zip(shares, sizes, strict=True)], 1)
