"""This rank's share of the KV cache, in segments that rank 0 makes, shrinks and drops."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ringattn.architecture import Architecture
from ringattn.kernels.cpu import empty_kv
from ringattn.layout import Layout
from ringattn.schedule import Source


@dataclass
class Segment:
    layout: Layout
    layers: list[Tensor]  # each [rows, 2, kv_heads, dim]


class KVCache:
    def __init__(self, arch: Architecture, dtype: torch.dtype, device: torch.device, rank: int) -> None:
        self._row_shape = (2, arch.kv_heads, arch.head_dim)
        self._layers, self.dtype, self._device, self.rank = arch.layers, dtype, device, rank
        self.heads = range(arch.kv_heads)
        self.token_bytes = arch.layers * 2 * arch.kv_heads * arch.head_dim * dtype.itemsize
        self.segments: dict[int, Segment] = {}

    @property
    def held_bytes(self) -> int:
        return sum(layer.nbytes for segment in self.segments.values() for layer in segment.layers)

    def allocate(self, segment: int, layout: Layout, copy: tuple[int, int] | None = None) -> None:
        shape = (layout.size(self.rank), *self._row_shape)
        layers = [empty_kv(shape, self.dtype, self._device) for _ in range(self._layers)]
        if copy:
            rows = layout.row(self.rank, copy[1])
            for layer, original in zip(layers, self.segments[copy[0]].layers, strict=True):
                layer[:rows] = original[:rows]
        self.segments[segment] = Segment(layout, layers)

    def shrink(self, segment: int, stop: int) -> None:
        """Keep the positions before `stop`. Layer by layer, so that two whole copies never exist."""
        kept = self.segments[segment]
        if stop <= kept.layout.start:
            del self.segments[segment]
            return
        kept.layout = kept.layout.until(stop)
        rows = kept.layout.size(self.rank)
        if rows < len(kept.layers[0]):
            for index in range(self._layers):
                kept.layers[index] = kept.layers[index][:rows].clone()

    def store(self, layer: int, target: Source, kv: Tensor) -> None:
        self.segments[target.segment].layers[layer][target.rows.start : target.rows.stop] = kv

    def fetch(self, layer: int, source: Source) -> Tensor:
        return self.segments[source.segment].layers[layer][source.rows.start : source.rows.stop]

    def export(self, source: Source) -> Tensor:
        """[layers, tokens, 2, heads, width] as stored, in host memory."""
        return torch.stack([self.fetch(layer, source).cpu() for layer in range(self._layers)]).contiguous()

    def restore(self, target: Source, heads: range, kv: Tensor) -> None:
        for layer in range(self._layers):
            self.fetch(layer, target)[:, :, heads.start : heads.stop] = kv[layer]
