"""One rank's model, cache and ring. Every rank executes the same commands in the same order."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn.attention.backends.choice import choose_kernel, choose_sparse_kernel
from ringattn.attention.ring import Ring
from ringattn.config.options import format_size, parse_size
from ringattn.distributed import devices
from ringattn.distributed.control import Control
from ringattn.distributed.groups import Membership
from ringattn.distributed.mesh import Mesh
from ringattn.engine.commands import Allocate, Append, Command, Digest, Extend, Report, Restore, Save, Shrink
from ringattn.engine.rotating_step import StepAttention
from ringattn.engine.sampler import Score, score
from ringattn.engine.sizing import LOGITS_AT_ONCE, Sizing, check_mesh
from ringattn.errors import InputError, PeerError, RingError
from ringattn.kv_cache import files as kv_files
from ringattn.kv_cache.pool import KVCache
from ringattn.models import rope
from ringattn.models.decoder import Decoder
from ringattn.models.loader import Loader, random_weights
from ringattn.models.weights import Weights, tensor_shapes
from ringattn.ops.dtypes import pick_dtype
from ringattn.ops.encoding import Encoding
from ringattn.ops.pointwise import pointwise_for
from ringattn.tokenizer.inputs import InputProcessor


class Output(NamedTuple):
    """What rank 0 gets for one append."""

    logits: Tensor | None  # [vocabulary], fp32
    scores: list[Score]
    blocks: list[int]  # of a sparse step: pairs of blocks kept, and pairs in all


@dataclass(frozen=True)
class RankReport:
    kv_tokens: int  # reserved, whether filled yet or not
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
        self,
        processor: InputProcessor,
        member: Membership,
        control: Control,
        on_layer: Callable[[int, int], None],
    ) -> None:
        options, arch, ways = processor.options, processor.arch, processor.options.tensor_parallel
        self._loader = Loader(processor.checkpoint)
        self._control, self._busy_seconds = control, 0.0
        with control.together():
            check_mesh(arch, ways, member.size, min(member.local_size, member.size))
            self.device = devices.pick_device(options.device, member.local_rank)
            self.dtype = pick_dtype(options.dtype, arch.stored_dtype, self.device)
            self.sizing = Sizing(arch, options, member.size // ways, self.device.type, self.dtype.itemsize)
            self._select_device()
        self.mesh = Mesh(member, control, ways, self.device, self.dtype)
        try:
            with control.together(), devices.on_out_of_memory(self._weights_do_not_fit):
                self._load(processor, on_layer)
            resident, on_host = self._agree_on_capacity()
        except BaseException:
            self.mesh.close()
            raise
        self.kv_capacity = resident + on_host
        self.cache = KVCache(self.sizing, self.ring.encoding, self.device, member.rank, resident)
        self._frequencies = lru_cache(64)(lambda rope_length: rope.frequencies(arch.rope, rope_length))

    def execute(self, command: Command) -> Any:
        self._select_device()
        match command:
            case Allocate():
                return self._allocate(command)
            case Shrink(segment, stop):
                with devices.on_out_of_memory(self._step_does_not_fit):
                    return self.cache.shrink(segment, stop)
            case Extend():
                with self.stepping():
                    return self._extend(command)
            case Save():
                return self._control.collect(
                    lambda: kv_files.write_parts(self.cache, command, str(self._control.rank))
                )
            case Restore():
                with self._control.together(patient=False):
                    return kv_files.read_parts(self.cache, command)
            case Digest():
                names = sorted(tensor_shapes(self.sizing.arch))[self._control.rank :: self._control.size]
                return self._control.collect(lambda: self._loader.digests(names))
            case Report():
                return [RankReport(**figures) for figures in self._control.all_gather(asdict(self._report()))]
        raise TypeError(f"{type(command).__name__} is not for the engine.")

    @contextmanager
    def stepping(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            with devices.on_out_of_memory(self._step_does_not_fit):
                yield
            devices.synchronize(self.device)  # so that progress and time shares are true
        finally:
            if self.mesh.aborted:  # whatever the step gave is void
                raise PeerError("Another rank has ended, so the ring cannot go on.")
        self._busy_seconds += time.perf_counter() - started

    def _load(self, processor: InputProcessor, on_layer: Callable[[int, int], None]) -> None:
        options, local, group = processor.options, self.sizing.local, self.mesh.tensor
        opener = random_weights if options.load_format == "dummy" else self._loader.open_weights
        weights = Weights(
            processor.arch,
            opener(tensor_shapes(processor.arch), self.device),
            self.dtype,
            group.rank,
            group.size,
        )
        shape = local.heads, local.kv_heads, local.head_dim
        kernel = choose_kernel(options.attention_backend, self.device, self.dtype, *shape)
        self._sparse_kernel = (
            choose_sparse_kernel(self.device, self.dtype, *shape, self.sizing.chunking.block_size)
            if options.sparse
            else None
        )
        pointwise = pointwise_for(self.device)
        self.ring = Ring(
            self.mesh.ring, kernel, pointwise, Encoding(self.dtype, self.sizing.quantized, pointwise)
        )
        self.model = Decoder(processor.arch, weights, pointwise, group, on_layer)
        if self.device.type == "cuda" and group.size == 1:  # collectives stay out of graphs
            self.model.capture_graphs(min(options.max_num_seqs, 64))

    def _select_device(self) -> None:
        if self.device.type == "cuda":  # the choice holds for one thread only
            torch.cuda.set_device(self.device)

    def _agree_on_capacity(self) -> tuple[int, int]:
        """Tokens of KV that every rank can hold on its device, and in host memory."""
        sizing, options = self.sizing, self.sizing.options
        resident = sizing.kv_budget(devices.free_memory(self.device, self.mesh.ranks_on_device))
        resident = resident if options.kv_cache_memory is None else parse_size(options.kv_cache_memory)
        on_host = parse_size(options.kv_offload_memory or 0)
        if options.kv_offload and options.kv_offload_memory is None:
            free = devices.free_memory(torch.device("cpu"), self.mesh.ranks_on_host)
            on_host = max(0, free - resident * (self.device.type == "cpu"))
        budgets = zip(*self._control.all_gather([resident, on_host]), strict=True)
        resident, on_host = (min(budget) // sizing.kv_token_bytes for budget in budgets)
        return resident, on_host

    def _allocate(self, command: Allocate) -> None:
        try:
            with self._control.together(patient=False), devices.on_out_of_memory(self._kv_does_not_fit):
                self.cache.allocate(*command)
        except InputError:
            self.cache.segments.pop(command.segment, None)
            raise

    def _extend(self, command: Extend) -> list[Output]:
        appends = command.appends
        attention = StepAttention(command, self.cache, self.ring, self.sizing, self._sparse_kernel)
        # For each append, the rows to score, with each one's index among its targets.
        scored = [
            _scored_rows(append, runs, first_row)
            for append, runs, first_row in zip(appends, attention.runs, attention.first_rows, strict=False)
        ]
        last_rows = [
            stop - 1
            for append, stop in zip(appends, attention.first_rows[1:], strict=True)
            if append.wants_logits
        ]
        rows = last_rows + [row for pairs in scored for row, _ in pairs]
        read = any(append.wants_logits or append.targets for append in appends)
        hidden = self._forward(appends, attention, rows if read else None)
        if self.mesh.ring.rank and not command.rotates:
            return []

        counts = self._control.all_gather(attention.block_counts()) if command.sparse else [[0, 0]]
        blocks = [sum(column) for column in zip(*counts, strict=True)]
        last, *parts = hidden.split([len(last_rows), *map(len, scored)])
        logits = iter(self.model.logits(last) if last_rows else ())
        outputs = []
        for append, pairs, states in zip(appends, scored, parts, strict=True):
            indices = [index for _, index in pairs]
            scores = self._score(states, [append.targets[index] for index in indices], append.top)
            if command.rotates and append.targets:
                shares = self._control.all_gather(list(zip(indices, scores, strict=True)))
                shares = shares[:: self.mesh.tensor.size]
                scores = [Score.of(*found) for _, found in sorted(pair for share in shares for pair in share)]
            outputs.append(Output(next(logits) if append.wants_logits else None, scores, blocks))
        return outputs

    def _forward(self, appends: list[Append], attention: StepAttention, rows: list[int] | None) -> Tensor:
        """Final hidden states at `rows`. With None, the last layer only stores its KV."""
        arch = self.sizing.local
        tokens: list[int] = []
        angles = []
        for append, runs in zip(appends, attention.runs, strict=True):
            start = append.positions.start
            for run in runs:
                tokens += append.tokens[run.start - start : run.stop - start]
                angles.append(
                    torch.arange(run.start, run.stop).float()[:, None] * self._frequencies(append.rope_length)
                )
        if not tokens:  # this rank has no share of the chunk, but still passes KV on
            nothing = torch.empty(0, arch.heads, arch.head_dim, dtype=self.dtype, device=self.device)
            for layer in range(arch.layers - (rows is None)):
                attention.attend(layer, nothing)
            return nothing
        cos, sin = rope.tables(arch.rope, torch.cat(angles).to(self.device), self.dtype)
        wanted = None if rows is None else torch.tensor(rows, dtype=torch.long, device=self.device)
        return self.model.forward(torch.tensor(tokens, device=self.device), cos, sin, attention, wanted)

    def _score(self, hidden: Tensor, targets: list[int], top: int) -> list[Score]:
        count = max(1, LOGITS_AT_ONCE // self.sizing.arch.vocab_size)
        scores = []
        for first in range(0, len(targets), count):
            scores += score(
                self.model.logits(hidden[first : first + count]), targets[first : first + count], top
            )
        return scores

    def _report(self) -> RankReport:
        resident, on_host = self.cache.held_rows
        transports, token_bytes = (self.mesh.ring, self.mesh.tensor), self.sizing.kv_token_bytes
        return RankReport(
            kv_tokens=resident + on_host,
            kv_bytes=(resident + on_host) * token_bytes,
            offloaded_bytes=on_host * token_bytes,
            weight_bytes=self.model.weight_bytes,
            kv_bytes_sent=self.mesh.ring.kv_bytes_sent,
            partial_bytes_sent=sum(transport.partial_bytes_sent for transport in transports),
            peak_memory_bytes=devices.peak_memory(self.device),
            busy_seconds=self._busy_seconds,
            wait_seconds=sum(transport.wait_seconds() for transport in transports),
        )

    def _weights_do_not_fit(self) -> InputError:
        return InputError(
            f"Out of memory on {self.device} for {format_size(self.sizing.weight_bytes)} of weights. "
            "Free the device, or use --tensor-parallel, a 16-bit --dtype or a smaller model."
        )

    def _kv_does_not_fit(self) -> InputError:
        return InputError(
            f"Out of memory on {self.device} for the KV cache. Use more ranks or a shorter prompt, "
            "or lower --kv-cache-memory so that old prompts are evicted sooner."
        )

    def _step_does_not_fit(self) -> RingError:
        return RingError(
            f"Rank {self._control.rank} ran out of memory on {self.device} in the middle of a step. Lower "
            f"--chunk-size (now {self.sizing.chunking.chunk_size}) or --kv-cache-memory, or use more ranks."
        )


def _scored_rows(append: Append, runs: list[range], first_row: int) -> list[tuple[int, int]]:
    if not append.targets:
        return []
    indices = (position - append.positions.start - append.first_scored for run in runs for position in run)
    return [(row, index) for row, index in enumerate(indices, first_row) if 0 <= index < len(append.targets)]
