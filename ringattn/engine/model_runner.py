"""One rank's decoder, pool and ring. Every rank executes the same commands in the same order."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.attention.ring import Ring
from ringattn.config.model import ModelConfig
from ringattn.distributed import devices
from ringattn.distributed.control import Control
from ringattn.distributed.groups import Membership, peer_error
from ringattn.distributed.mesh import Mesh
from ringattn.engine.commands import Append, Command, Digest, ForwardBatch, Report, Restore, Save, pages_from
from ringattn.engine.decode_graphs import DecodeGraphs
from ringattn.engine.logprobs import Score, score_table
from ringattn.engine.paged_step import PagedSteps
from ringattn.engine.rotating_step import RotatingStep
from ringattn.engine.sizing import LOGITS_AT_ONCE, Sizing, check_mesh
from ringattn.engine.startup import Startup
from ringattn.engine.step_inputs import OutputRows, StepModel
from ringattn.errors import RingError
from ringattn.kv_cache.files import KVFiles
from ringattn.kv_cache.shard import Shard
from ringattn.models.loader import Loader
from ringattn.models.weights import tensor_shapes
from ringattn.ops.dtypes import pick_dtype

log = logging.getLogger(__name__)


class ForwardOutput(NamedTuple):
    """Meaningful on rank 0 only."""

    logits: Tensor  # [sampled tokens, vocabulary] in fp32; the device may still be computing them
    scores: list[list[Score]]  # of each append's targets
    blocks: tuple[int, int] = (0, 0)  # of a sparse step: pairs of blocks kept, and pairs in all


@dataclass(frozen=True)
class RankReport:
    kv_tokens: int  # the room in its pages that are in use or cached
    kv_bytes: int
    offloaded_bytes: int  # of `kv_bytes`, those in host memory
    weight_bytes: int
    kv_bytes_sent: int
    partial_bytes_sent: int
    peak_memory_bytes: int
    busy_seconds: float  # in steps, waits included
    wait_seconds: float  # for transfers; counted during benchmarks only


class ModelRunner:
    def __init__(
        self, config: ModelConfig, member: Membership, control: Control, on_layer: Callable[[int, int], None]
    ) -> None:
        options, arch, ways = config.options, config.arch, config.options.tensor_parallel
        self._control, self._loader = control, Loader(config.checkpoint)
        self._busy_seconds = self._step_started = 0.0
        self._graphs: DecodeGraphs | None = None
        with control.together():
            check_mesh(arch, ways, member.size, min(member.local_size, member.size))
            if arch.tied_embeddings and options.load_format != "dummy" and self._loader.has_own_head():
                log.warning("config.json ties the head to the embedding, but both are stored, and differ.")
                arch = replace(arch, tied_embeddings=False)
            self.device = devices.pick_device(options.device, member.local_rank)
            self.dtype = pick_dtype(options.dtype, arch.stored_dtype, self.device)
            self.sizing = Sizing(arch, options, member.size // ways, self.device.type, self.dtype.itemsize)
            self._select_device()
        self.mesh = Mesh(member, control, ways, self.device, self.dtype)
        try:
            startup = Startup(self.sizing, self.mesh, control, self.device, self.dtype)
            self.kernels = kernels = startup.choose_kernels()
            self.decoder = startup.load_decoder(self._loader, kernels.pointwise, on_layer)
            self.pool = startup.reserve_pool(kernels.encoding)
            self.ring = Ring(self.mesh.ring, kernels.dense, kernels.pointwise, kernels.encoding)
            self._model = StepModel(self.decoder, self.pool)
            self._paged_steps = PagedSteps(self._model, self.ring, kernels.paged)
            if all(control.all_gather(self._can_capture())):
                self._graphs = DecodeGraphs(
                    self._paged_steps, self.sizing, [self.mesh.ring, self.mesh.tensor]
                )
                self._graphs.capture(control, config.max_model_len)
        except BaseException:
            self.close()
            raise

    def execute(self, command: Command) -> Any:
        self._select_device()
        match command:
            case ForwardBatch():
                with self.begin_step():
                    return self._forward(command)
            case Save():
                files = self._files(command, command.length)
                return self._control.collect(lambda: files.write(str(self._control.rank)))
            case Restore(positions=(start, stop)):
                with self._control.together(patient=False):
                    return self._files(command, stop).read(command.parts, start)
            case Digest():
                names = sorted(tensor_shapes(self.sizing.arch))[self._control.rank :: self._control.size]
                return self._control.collect(lambda: self._loader.digests(names))
            case Report():
                return self._control.all_gather(self._figures())
        raise TypeError(f"{type(command).__name__} is not for a model runner.")

    @contextmanager
    def begin_step(self) -> Iterator[None]:
        """Around the launching of a step's work."""
        self._step_started = time.perf_counter()
        try:
            with devices.on_out_of_memory(self._step_does_not_fit):
                yield
        finally:
            self._check_peers()

    def end_step(self) -> None:
        """Waits for the device. Until then, nothing that the step gave may be read."""
        devices.synchronize(self.device)
        self._check_peers()
        self._busy_seconds += time.perf_counter() - self._step_started

    def _check_peers(self) -> None:
        if self.mesh.aborted:  # whatever the step gave is void
            raise peer_error(timed_out=False)

    def close(self) -> None:
        if self._graphs:
            self._graphs.close()
        self.mesh.close()

    def _select_device(self) -> None:
        if self.device.type == "cuda":  # the choice holds for one thread only
            torch.cuda.set_device(self.device)

    def _can_capture(self) -> bool:
        return self.kernels.paged.capturable and self.mesh.capturable and self.pool.resident > 0

    def _forward(self, batch: ForwardBatch) -> ForwardOutput:
        rank, ranks = self.mesh.ring.rank, self.mesh.ring.size
        for source, target in batch.page_copies:
            if source % ranks == rank:
                self.pool.copy_page(source // ranks, target // ranks)
        if batch.rotates:
            return self._rotate(batch)

        plan = self._paged_steps.plan(batch.appends)
        if self._graphs and (logits := self._graphs.replay(plan)) is not None:
            return ForwardOutput(logits, [[] for _ in batch.appends])
        hidden = self._paged_steps.run(plan)
        logits = self._logits(plan.output_rows, hidden, split=True)
        if rank:  # the ring's first rank has the same hidden states
            return ForwardOutput(logits, [])
        tables = self._score_tables(batch.appends, plan.output_rows, hidden)
        scores = [
            [Score.from_row(row, append.top) for row in table]
            for append, table in zip(batch.appends, tables, strict=True)
        ]
        return ForwardOutput(logits, scores)

    def _rotate(self, batch: ForwardBatch) -> ForwardOutput:
        (append,) = batch.appends
        step = RotatingStep(
            append, self._model, self.ring, self.sizing, self.kernels.sparse if batch.sparse else None
        )
        hidden = step.run()
        logits = self._logits(step.output_rows, hidden, split=False)
        (table,) = self._score_tables(batch.appends, step.output_rows, hidden)
        scores, blocks = [], (0, 0)
        if append.targets:  # each rank has scored its own positions; a tensor group's ranks have the same
            shares = self._control.all_gather(list(zip(step.output_rows.scored[0], table, strict=True)))
            rows = sorted(pair for share in shares[:: self.mesh.tensor.size] for pair in share)
            scores = [Score.from_row(row, append.top) for _, row in rows]
        if step.selector:
            kept, visible = zip(*self._control.all_gather(step.selector.counts()), strict=True)
            blocks = sum(kept), sum(visible)
        return ForwardOutput(logits, [scores], blocks)

    def _logits(self, rows: OutputRows, hidden: Tensor, split: bool) -> Tensor:
        return self.decoder.logits(hidden[: rows.sampled], split) if rows.sampled else hidden[:0]

    def _score_tables(
        self, appends: list[Append], rows: OutputRows, hidden: Tensor
    ) -> list[list[list[float]]]:
        """Each append's `score_table` of the targets that this rank has."""
        _, *scored = hidden.split([rows.sampled, *map(len, rows.scored)])
        at_once = max(1, LOGITS_AT_ONCE // self.sizing.arch.vocab_size)
        tables = []
        for append, indices, states in zip(appends, rows.scored, scored, strict=True):
            table = []
            for first in range(0, len(indices), at_once):
                targets = [append.targets[index] for index in indices[first : first + at_once]]
                logprobs = self.decoder.logits(states[first : first + at_once], split=False).log_softmax(-1)
                table += score_table(logprobs, torch.tensor(targets, device=self.device), append.top).tolist()
            tables.append(table)
        return tables

    def _files(self, command: Save | Restore, length: int) -> KVFiles:
        ring = self.mesh.ring
        shard = Shard(pages_from(command.pages), length, self.pool.shape.page_size, ring.rank, ring.size)
        return KVFiles(self.pool, shard, Path(command.folder), command.salt)

    def _figures(self) -> dict[str, float]:
        """The part of a `RankReport` that only this rank knows."""
        transports = (self.mesh.ring, self.mesh.tensor)
        return {
            "weight_bytes": self.decoder.weight_bytes,
            "kv_bytes_sent": self.mesh.ring.kv_bytes_sent,
            "partial_bytes_sent": sum(transport.partial_bytes_sent for transport in transports),
            "peak_memory_bytes": devices.peak_memory(self.device),
            "busy_seconds": self._busy_seconds,
            "wait_seconds": sum(transport.wait_seconds() for transport in transports),
        }

    def _step_does_not_fit(self) -> RingError:
        return RingError(
            f"Rank {self._control.rank} ran out of memory on {self.device} in the middle of a step.",
            f"Lower --chunk-size (now {self.sizing.chunking.chunk_size}) or --kv-cache-memory, "
            "or use more ranks.",
        )
