"""One rank's model, cache and ring. Every rank executes the same commands in the same order."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringattn import devices, kv_files, rope
from ringattn.cache import KVCache
from ringattn.checkpoint import random_weights
from ringattn.commands import Allocate, Append, Command, Digest, Extend, Report, Restore, Save, Shrink
from ringattn.errors import InputError, PeerError, RingError
from ringattn.kernels.choice import choose_kernel
from ringattn.kernels.pointwise import pointwise_for
from ringattn.model import Model, tensor_shapes
from ringattn.ring import Ring
from ringattn.sampling import Score, score
from ringattn.settings import format_size, parse_size
from ringattn.sizing import LOGITS_AT_ONCE, Sizing
from ringattn.spec import Spec
from ringattn.step import StepAttention
from ringattn.transport import Control, Lifeline, Membership, Transport


class Output(NamedTuple):
    """What rank 0 gets for one append."""

    logits: Tensor | None  # [vocabulary], fp32
    scores: list[Score]


@dataclass(frozen=True)
class RankReport:
    kv_tokens: int  # reserved, whether filled yet or not
    kv_bytes: int
    kv_bytes_sent: int
    partial_bytes_sent: int
    peak_memory_bytes: int
    busy_seconds: float  # in steps, waits included
    wait_seconds: float  # for transfers; counted during benchmarks only


class Engine:
    def __init__(
        self, spec: Spec, member: Membership, control: Control, on_layer: Callable[[int, int], None]
    ) -> None:
        options, arch = spec.options, spec.arch
        self._checkpoint = spec.checkpoint
        self._control, self._busy_seconds = control, 0.0
        with control.together():
            self.device = devices.pick_device(options.device, member.local_rank)
            self.dtype = devices.pick_dtype(options.dtype, arch.stored_dtype, self.device)
            self.sizing = Sizing(arch, options, member.size, self.device.type, self.dtype.itemsize)
            self._select_device()
            shapes = tensor_shapes(arch)
            dummy = options.load_format == "dummy"
            read = (random_weights if dummy else spec.checkpoint.open_weights)(shapes, self.device)
            with devices.on_out_of_memory(self._weights_do_not_fit):
                kernel = choose_kernel(
                    options.attention_backend,
                    self.device,
                    self.dtype,
                    arch.heads,
                    arch.kv_heads,
                    arch.head_dim,
                )
                pointwise = pointwise_for(self.device)
                self.model = Model(arch, read, self.dtype, pointwise, on_layer)
                if self.device.type == "cuda":
                    self.model.capture_graphs(options.max_num_seqs)
            del read

        pool = devices.memory_pool(self.device)
        ranks = control.all_gather(
            [pool, os.environ.get("NCCL_HOSTID"), f"{self.dtype} on {self.device.type}"]
        )
        if len(kinds := {kind for _, _, kind in ranks}) > 1:
            raise InputError(f"The ranks differ: {' and '.join(sorted(kinds))}. Set --device and --dtype.")
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        use_nccl = self.device.type == "cuda" and len(set(map(tuple, ranks))) == member.size
        self.ring = Ring(Transport.connect(member, use_nccl, control.timeout), kernel, pointwise)
        self.cache = KVCache(arch, self.dtype, self.device, member.rank)
        self.kv_capacity = self._agree_on_capacity(sharers=sum(name == pool for name, _, _ in ranks))
        watched = use_nccl and member.size > 1
        self._lifeline = Lifeline(member, control.timeout, self.ring.transport.abort) if watched else None
        self._frequencies = lru_cache(64)(lambda horizon: rope.frequencies(arch.rope, horizon))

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
                return self._control.collect(lambda: kv_files.write_parts(self.cache, command, str(self._control.rank)))
            case Restore():
                with self._control.together(patient=False):
                    return kv_files.read_parts(self.cache, command)
            case Digest():
                names = sorted(tensor_shapes(self.sizing.arch))[self._control.rank :: self._control.size]
                return self._control.collect(lambda: self._checkpoint.digests(names))
            case Report():
                return [RankReport(*figures) for figures in self._control.all_gather(self._figures())]
        raise TypeError(f"{type(command).__name__} is not for the engine.")

    @contextmanager
    def stepping(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            with devices.on_out_of_memory(self._step_does_not_fit):
                yield
            devices.synchronize(self.device)  # so that progress and time shares are true
        finally:
            if self.ring.transport.aborted:  # whatever the step gave is void
                raise PeerError("Another rank has ended, so the ring cannot go on.")
        self._busy_seconds += time.perf_counter() - started

    def close(self) -> None:
        self.ring.transport.close()
        if self._lifeline:
            self._lifeline.close()

    def _select_device(self) -> None:
        if self.device.type == "cuda":  # the choice holds for one thread only
            torch.cuda.set_device(self.device)

    def _agree_on_capacity(self, sharers: int) -> int:
        """Tokens of KV that every rank can hold."""
        stated = self.sizing.options.kv_cache_memory
        if stated is None:
            budget = devices.free_memory(self.device, sharers) - self.sizing.workspace_bytes
        else:
            budget = parse_size(stated)
        return max(0, min(self._control.all_gather(budget)) // self.sizing.kv_token_bytes)

    def _allocate(self, command: Allocate) -> None:
        try:
            with self._control.together(patient=False), devices.on_out_of_memory(self._kv_does_not_fit):
                self.cache.allocate(*command)
        except InputError:
            self.cache.segments.pop(command.segment, None)
            raise

    def _extend(self, command: Extend) -> list[Output]:
        appends = command.appends
        attention = StepAttention(command, self.cache, self.ring, self.sizing)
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
        if self._control.rank and not command.rotates:
            return []

        last, *parts = hidden.split([len(last_rows), *map(len, scored)])
        logits = iter(self.model.logits(last) if last_rows else ())
        outputs = []
        for append, pairs, states in zip(appends, scored, parts, strict=True):
            indices = [index for _, index in pairs]
            scores = self._score(states, [append.targets[index] for index in indices], append.top)
            if command.rotates and append.targets:
                shares = self._control.all_gather(list(zip(indices, scores, strict=True)))
                scores = [Score.of(*found) for _, found in sorted(pair for share in shares for pair in share)]
            outputs.append(Output(next(logits) if append.wants_logits else None, scores))
        return outputs

    def _forward(self, appends: list[Append], attention: StepAttention, rows: list[int] | None) -> Tensor:
        """Final hidden states at `rows`. With None, the last layer only stores its KV."""
        arch = self.sizing.arch
        tokens: list[int] = []
        angles = []
        for append, runs in zip(appends, attention.runs, strict=True):
            start = append.positions.start
            for run in runs:
                tokens += append.tokens[run.start - start : run.stop - start]
                angles.append(
                    torch.arange(run.start, run.stop).float()[:, None] * self._frequencies(append.horizon)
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

    def _figures(self) -> list[float]:
        transport, held = self.ring.transport, self.cache.held_bytes
        sent = [transport.kv_bytes_sent, transport.partial_bytes_sent]
        times = [self._busy_seconds, transport.wait_seconds()]
        return [held // self.sizing.kv_token_bytes, held, *sent, devices.peak_memory(self.device), *times]

    def _weights_do_not_fit(self) -> InputError:
        return InputError(
            f"Out of memory on {self.device} for {format_size(self.sizing.weight_bytes)} of weights. "
            "Free the device, or use a 16-bit --dtype or a smaller model."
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
