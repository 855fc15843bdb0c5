"""One rank's share of a saved document's KV, written and read in parts of bounded size."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ringattn.attention.layout import Layout
from ringattn.attention.plans import Source
from ringattn.engine.commands import Restore, Save
from ringattn.errors import InputError
from ringattn.kv_cache.pool import KVCache

_PART_BYTES = 2**25

Part = dict[str, Any]  # {"file": name, "heads": [first, stop], "runs": [[first position, stop], ...]}


def write_parts(cache: KVCache, command: Save, name: str) -> list[Part]:
    parts: list[Part] = []
    most = max(1, _PART_BYTES // cache.token_bytes)
    for segment, stop in command.path:
        layout = cache.segments[segment].layout
        held = range(layout.row(cache.rank, stop))
        for rows in (held[first : first + most] for first in held[::most]):
            runs = layout.runs(cache.rank, rows)
            kv = cache.export(Source(segment, rows))
            file = f"kv-{name}-{len(parts)}.safetensors"
            write_file(
                Path(command.folder, file),
                {"kv": kv, "checksums": _checksums(kv, runs, cache.heads, command.salt)},
            )
            heads = [cache.heads.start, cache.heads.stop]
            parts.append({"file": file, "heads": heads, "runs": [[run.start, run.stop] for run in runs]})
    return parts


def read_parts(cache: KVCache, command: Restore) -> None:
    """Fills the segment from the rows and heads that this rank owns, whoever wrote them."""
    layout = cache.segments[command.segment].layout
    filled = 0
    for part in command.parts:
        saved_heads = range(*part["heads"])
        heads = range(max(saved_heads.start, cache.heads.start), min(saved_heads.stop, cache.heads.stop))
        wanted = list(_owned(part["runs"], layout, cache.rank)) if heads else []
        if not wanted:
            continue
        path, columns = (
            Path(command.folder, part["file"]),
            slice(heads.start - saved_heads.start, heads.stop - saved_heads.start),
        )
        try:
            with safe_open(path, "pt") as file:
                stored, sums = file.get_tensor("kv"), file.get_tensor("checksums")
                for first, run in wanted:
                    rows = slice(first, first + len(run))
                    kv = stored[:, rows, :, columns]
                    if kv.dtype != cache.dtype or not torch.equal(
                        _checksums(kv, [run], heads, command.salt), sums[:, rows, columns]
                    ):
                        raise InputError(f"{path} is damaged: its checksums do not match.")
                    cache.restore(Source(command.segment, layout.rows(cache.rank, run)), heads, kv)
                    filled += len(run) * len(heads)
        except (SafetensorError, OSError, IndexError, RuntimeError) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from None
    if filled != layout.size(cache.rank) * len(cache.heads):
        raise InputError(f"{command.folder} is damaged: its parts do not cover the document.")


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


def _owned(saved_runs: list[list[int]], layout: Layout, rank: int) -> Iterator[tuple[int, range]]:
    """This rank's runs within a part, each with its first row there."""
    first = 0
    for start, stop in saved_runs:
        for run in layout.runs(rank, layout.rows(rank, range(start, stop))):
            yield first + run.start - start, run
        first += stop - start


def _checksums(kv: Tensor, runs: list[range], heads: range, salt: int) -> Tensor:
    """[layers, tokens, heads], so that a reader can check just what it reads.

    Each is the wrapping sum of a row's 32-bit words, its position, its head and the document's salt.
    """
    positions = torch.cat([torch.arange(run.start, run.stop, dtype=torch.int32) for run in runs])
    place = positions[:, None] + torch.arange(heads.start, heads.stop, dtype=torch.int32) + salt
    return kv.view(torch.int32).sum(-1, dtype=torch.int32).sum(2, dtype=torch.int32) + place
