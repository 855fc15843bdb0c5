"""One rank's share of a saved document's KV, written and read in parts of bounded size."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ringattn.attention.work_list import Ints
from ringattn.errors import InputError
from ringattn.kv_cache.pool import PagePool
from ringattn.kv_cache.shard import Shard

_PART_BYTES = 2**25

Part = dict[str, Any]  # {"file": name, "heads": [first, stop], "runs": [[first position, stop], ...]}


class KVFiles(NamedTuple):
    pool: PagePool
    shard: Shard
    folder: Path
    salt: int  # ties the files to the document's tokens

    def write(self, name: str) -> list[Part]:
        layout, rank, heads = self.shard.layout, self.shard.rank, self.pool.shape.kv_heads
        token_bytes = sum(layer[0, 0].nbytes for layer in self.pool.layers)
        held, most = range(layout.size(rank)), max(1, _PART_BYTES // token_bytes)
        parts: list[Part] = []
        for first in held[::most]:
            runs = layout.runs(rank, held[first : first + most])
            positions = np.concatenate([np.arange(run.start, run.stop) for run in runs])
            kv = self.pool.read(*self.shard.slots(positions))
            file = f"kv-{name}-{len(parts)}.safetensors"
            write_file(self.folder / file, {"kv": kv, "checksums": self._checksums(kv, positions, heads)})
            spans = [[run.start, run.stop] for run in runs]
            parts.append({"file": file, "heads": [heads.start, heads.stop], "runs": spans})
        return parts

    def read(self, parts: list[Part], start: int) -> None:
        """Checks this rank's rows and heads, whoever wrote them, and keeps those from `start` on."""
        own, found = self.pool.shape.kv_heads, 0
        for part in parts:
            first_head, stop_head = part["heads"]
            heads = range(max(first_head, own.start), min(stop_head, own.stop))
            if heads:
                found += self._read_part(part, heads, start) * len(heads)
        if found != self.shard.layout.size(self.shard.rank) * len(own):
            raise InputError(f"{self.folder} is damaged: its parts do not cover the document.")

    def _read_part(self, part: Part, heads: range, start: int) -> int:
        """Returns how many of its tokens are this rank's."""
        wanted = list(self._owned(part["runs"]))
        if not wanted:
            return 0
        path = self.folder / part["file"]
        columns = slice(heads.start - part["heads"][0], heads.stop - part["heads"][0])
        try:
            with safe_open(path, "pt") as file:
                stored, sums = file.get_tensor("kv"), file.get_tensor("checksums")
                for first, run in wanted:
                    rows, positions = slice(first, first + len(run)), np.arange(run.start, run.stop)
                    kv = stored[:, rows, :, columns]
                    if kv.dtype != self.pool.encoding.stored_dtype or not torch.equal(
                        self._checksums(kv, positions, heads), sums[:, rows, columns]
                    ):
                        raise InputError(f"{path} is damaged: its checksums do not match.")
                    cached = max(0, start - run.start)
                    self.pool.write(*self.shard.slots(positions[cached:]), heads, kv[:, cached:])
        except (SafetensorError, OSError, IndexError, RuntimeError) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from None
        return sum(len(run) for _, run in wanted)

    def _owned(self, saved_runs: list[list[int]]) -> Iterator[tuple[int, range]]:
        """This rank's runs within a part, each with its first row there."""
        first = 0
        for start, stop in saved_runs:
            for run in self.shard.layout.owned(self.shard.rank, range(start, stop)):
                yield first + run.start - start, run
            first += stop - start

    def _checksums(self, kv: Tensor, positions: Ints, heads: range) -> Tensor:
        """[layers, tokens, heads], so that a reader can check just what it reads.

        Each is the wrapping sum of a row's 32-bit words, its position, its head and the document's salt.
        """
        place = torch.from_numpy(positions[:, None] + np.array(heads)).to(torch.int32) + self.salt
        return kv.view(torch.int32).sum(-1, dtype=torch.int32).sum(2, dtype=torch.int32) + place


def write_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    try:
        save_file(tensors, path, metadata)
        flush(path)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot write {path}: {error}. Every rank needs this folder, with room in it."
        ) from None


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
