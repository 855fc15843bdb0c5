"""This rank's share of the KV cache, in segments that rank 0 makes, shrinks and drops."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ringattn.attention.backends.cpu import empty_kv
from ringattn.attention.layout import Layout
from ringattn.attention.plans import Source
from ringattn.engine.sizing import Sizing
from ringattn.kv_cache.offload import Stager, host_tensor
from ringattn.ops.encoding import Encoding

Tiers = tuple[
    Tensor, Tensor
]  # each [rows, 2, kv_heads, width]: the first rows on the device, the rest on the host


@dataclass
class Segment:
    layout: Layout
    layers: list[Tiers]


class KVCache:
    def __init__(
        self, sizing: Sizing, encoding: Encoding, device: torch.device, rank: int, resident_rows: int
    ) -> None:
        """`rank` counts through the whole mesh. At most `resident_rows` stay on `device`."""
        arch = sizing.local
        self.rank, tensor_rank = divmod(rank, sizing.options.tensor_parallel)
        self.heads = range(tensor_rank * arch.kv_heads, (tensor_rank + 1) * arch.kv_heads)
        self.dtype, self.token_bytes = encoding.stored_dtype, sizing.kv_token_bytes
        self._encoding, self._device, self._layers, self._resident_rows = (
            encoding,
            device,
            arch.layers,
            resident_rows,
        )
        self._row_shape = (2, arch.kv_heads, encoding.width(arch.head_dim))
        offloads = sizing.options.kv_offload
        self._stager = Stager((sizing.parcel, *self._row_shape), self.dtype, device) if offloads else None
        self.segments: dict[int, Segment] = {}

    @property
    def held_rows(self) -> tuple[int, int]:
        """On the device, and on the host."""
        resident, on_host = (sum(len(s.layers[0][tier]) for s in self.segments.values()) for tier in (0, 1))
        return resident, on_host

    def allocate(self, segment: int, layout: Layout, copy: tuple[int, int] | None = None) -> None:
        rows = layout.size(self.rank)
        resident = min(rows, self._resident_rows - self.held_rows[0]) if self._stager else rows
        self.segments[segment] = Segment(
            layout, [self._empty(resident, rows - resident) for _ in range(self._layers)]
        )
        if copy:
            copied = range(layout.row(self.rank, copy[1]))
            for layer in range(self._layers):
                self._write(
                    layer, Source(segment, copied), self._joined(layer, Source(copy[0], copied), self._device)
                )

    def shrink(self, segment: int, stop: int) -> None:
        """Keep the positions before `stop`. Layer by layer, so that two whole copies never exist."""
        kept = self.segments[segment]
        if stop <= kept.layout.start:
            del self.segments[segment]
            return
        kept.layout = kept.layout.until(stop)
        source = Source(segment, range(kept.layout.size(self.rank)))
        for layer, tiers in enumerate(kept.layers):
            if len(source.rows) < sum(map(len, tiers)):
                resident, on_host = self._tiers(layer, source)
                smaller = host_tensor(on_host.shape, self.dtype, self._device).copy_(on_host)
                kept.layers[layer] = tiers[0] if len(resident) == len(tiers[0]) else resident.clone(), smaller

    def store(self, layer: int, target: Source, kv: Tensor) -> None:
        if target.rows:
            self._write(layer, target, self._encoding.encode(kv))

    def fetch(self, layer: int, sources: list[Source]) -> Iterator[Tensor]:
        """Each source on the device, as it is stored."""
        if self._stager:
            return self._stager.stream([self._tiers(layer, source) for source in sources])
        return (self.segments[segment].layers[layer][0][rows.start : rows.stop] for segment, rows in sources)

    def export(self, source: Source) -> Tensor:
        """[layers, tokens, 2, heads, width] as stored, in host memory."""
        return torch.stack(
            [self._joined(layer, source, torch.device("cpu")) for layer in range(self._layers)]
        ).contiguous()

    def restore(self, target: Source, heads: range, kv: Tensor) -> None:
        """The reverse of `export`, for some of this rank's heads."""
        columns = slice(heads.start - self.heads.start, heads.stop - self.heads.start)
        for layer in range(self._layers):
            resident, on_host = self._tiers(layer, target)
            resident[:, :, columns], on_host[:, :, columns] = kv[layer].split([len(resident), len(on_host)])

    def _empty(self, resident: int, on_host: int) -> Tiers:
        return (
            empty_kv((resident, *self._row_shape), self.dtype, self._device),
            host_tensor((on_host, *self._row_shape), self.dtype, self._device),
        )

    def _tiers(self, layer: int, source: Source) -> Tiers:
        resident, on_host = self.segments[source.segment].layers[layer]
        start, stop = source.rows.start, source.rows.stop
        return resident[start:stop], on_host[max(start - len(resident), 0) : max(stop - len(resident), 0)]

    def _joined(self, layer: int, source: Source, device: torch.device) -> Tensor:
        return torch.cat([tier.to(device) for tier in self._tiers(layer, source)])

    def _write(self, layer: int, target: Source, stored: Tensor) -> None:
        resident, on_host = self._tiers(layer, target)
        resident.copy_(stored[: len(resident)])
        if len(on_host):
            on_host.copy_(stored[len(resident) :], non_blocking=True)
