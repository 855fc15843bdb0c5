"""Carries commands from rank 0 to every rank's model runner. The other ranks are its workers."""

import hashlib
import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from itertools import count
from typing import Any, Self

import torch

from ringattn.config.engine import EngineOptions
from ringattn.config.model import ModelConfig
from ringattn.config.options import format_size
from ringattn.distributed.control import Control
from ringattn.distributed.devices import core_count
from ringattn.distributed.groups import Membership, launched_membership, local_membership
from ringattn.distributed.launch import WorkerProcesses
from ringattn.engine import probes
from ringattn.engine.commands import (
    Close,
    Command,
    Digest,
    ForwardBatch,
    Load,
    Probe,
    Reply,
    Subgroup,
    decode,
    encode,
)
from ringattn.engine.model_runner import ModelRunner
from ringattn.engine.progress import progress_bar
from ringattn.engine.sizing import check_mesh
from ringattn.errors import InputError, PeerError, RequestError, RingError
from ringattn.tokenizer.inputs import InputProcessor

log = logging.getLogger(__name__)


class Executor:
    options: EngineOptions
    runner: ModelRunner

    def __init__(self, member: Membership, timeout_seconds: float, cleanup: ExitStack | None = None) -> None:
        self.rank, self.size, self._member = member.rank, member.size, member
        self.workers: WorkerProcesses | None = None
        self._subgroups = count()
        self._cleanup = cleanup or ExitStack()
        self.control = Control(member, timeout_seconds)
        self._cleanup.callback(self.control.close)
        # gloo aborts the process if one of its groups is still there at exit.
        self._release = weakref.finalize(self, self._cleanup.close)

    @classmethod
    def start(cls, options: EngineOptions) -> Self:
        """Join the ranks of torchrun or the caller's process group, or else start `options.ranks`."""
        timeout, workers, processor = options.distributed_timeout_seconds, None, None
        member = launched_membership()
        if member and options.ranks not in (None, member.size):
            raise InputError(
                f"ranks is {options.ranks}, but the launcher started {member.size}. Leave it out."
            )
        with ExitStack() as cleanup:
            if not member and options.ranks and options.ranks > 1:
                threads = torch.get_num_threads()
                cleanup.callback(torch.set_num_threads, threads)
                if "OMP_NUM_THREADS" not in os.environ:
                    threads = max(1, min(threads, core_count()) // options.ranks)
                torch.set_num_threads(threads)
                workers = WorkerProcesses(options.ranks, threads, timeout)
                cleanup.callback(workers.close)
                processor = InputProcessor(ModelConfig(options))
                _ = processor.tokenizer  # loads while the others import torch
                workers.wait_until_started()
                member = local_membership(workers.store_path, 0, options.ranks)
            executor = cls(member or Membership(), timeout, cleanup.pop_all())
        executor.options, executor.workers = options, workers
        if processor:
            executor.processor = processor
        return executor

    @cached_property
    def processor(self) -> InputProcessor:
        return InputProcessor(ModelConfig(self.options))

    @property
    def config(self) -> ModelConfig:
        return self.processor.config

    @cached_property
    def weights_digest(self) -> str:
        """On rank 0: equal for equal weights, however they are filed. Each rank reads a share of them."""
        if self.options.load_format == "dummy":
            return f"dummy on {self.runner.device.type}"
        return hashlib.sha256("".join(sorted(self.run(Digest()))).encode()).hexdigest()

    @property
    def closed(self) -> bool:
        return not self._release.alive

    def load(self) -> None:
        """On rank 0: have every rank load the model."""
        config, rope = self.config, self.config.arch.rope
        log.info(f"RoPE: {rope.describe()}; valid up to {rope.valid_length:,} tokens")
        for warning in rope.warnings:
            log.warning("RoPE: %s", warning)
        check_mesh(config.arch, self.options.tensor_parallel, self.size, self.size)
        if self.options.load_format != "dummy":
            config.checkpoint.weight_files()  # one download for this host
        self.run(Load(asdict(self.options) | {"revision": config.checkpoint.revision}, config.arch))
        runner, ranks = self.runner, "1 rank" if self.size == 1 else f"{self.size} ranks"
        log.info(
            f"{ranks} on {runner.device.type}, {str(runner.dtype).removeprefix('torch.')}, "
            f"{runner.kernels.dense.name} and {runner.kernels.paged.name} attention; "
            f"KV budget {format_size(runner.pool.pages * runner.sizing.page_bytes)} a rank"
        )

    def subgroup(self, options: EngineOptions, size: int | None = None) -> "Executor":
        """On rank 0: another executor, of all ranks or the first `size`. Close it before the next."""
        executor = self.run(Subgroup(size or self.size))
        executor.options, executor.workers = options, self.workers
        return executor

    def run(self, command: Command) -> Any:
        """On rank 0: have every rank execute `command`. A `ForwardBatch` must be followed by `end_step`."""
        with self._ending_on_failure():
            if self.size > 1:
                self.control.broadcast(encode(command))
            return None if isinstance(command, Reply) else self._execute(command)

    def end_step(self) -> None:
        """On rank 0. It stands apart from `run`, so that the sampler's work is queued before the wait."""
        with self._ending_on_failure():
            self.runner.end_step()

    def serve(self, until_reply: bool = False) -> Any:
        """On the other ranks: execute commands until rank 0 closes, or until it replies."""
        self.require_open()
        try:
            while not isinstance(command := decode(self.control.broadcast()), Close):
                if not isinstance(command, Reply):
                    with suppress(InputError):  # rank 0 got the same one
                        self._execute(command)
                    if isinstance(command, ForwardBatch):
                        self.runner.end_step()
                elif until_reply:
                    break
        except BaseException:
            self.abandon()
            raise
        if isinstance(command, Reply):
            return command.result()
        self.abandon()
        if until_reply:
            raise PeerError("Rank 0 closed the engine. Every rank must make the same calls.")

    def close(self) -> None:
        if self.closed:
            return
        with suppress(RingError):
            if self.rank:
                self.serve()
            elif self.size > 1:
                self.control.broadcast(encode(Close()))
        self.abandon()

    def abandon(self) -> None:
        """Leave without a word. The other ranks see their connections close, and end too."""
        self._release()
        vars(self).pop("runner", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self.rank and not issubclass(kind, InputError | RequestError):
            self.abandon()  # rank 0 knows nothing of this failure, and may be waiting
        self.close()

    def require_open(self) -> None:
        if self.closed:
            raise RingError("This engine was closed, or its ring has ended. Open a new one.")

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """Anything but an InputError leaves the ranks out of step."""
        self.require_open()
        try:
            yield
        except InputError:
            raise
        except BaseException as error:
            killed = []
            if self.workers and isinstance(error, PeerError):
                killed = self.workers.killed()
                self.workers.kill()  # first, or closing would wait for one that hangs
            if self.size > 1 or isinstance(error, RingError):  # alone, an interrupted step harms nothing
                self.abandon()
            if killed:
                raise PeerError(
                    f"Rank {killed[0]} was killed, so the ring cannot go on.",
                    "If the host ran out of memory, lower --kv-cache-memory or --ranks.",
                ) from None
            raise

    def _execute(self, command: Command) -> Any:
        with torch.inference_mode():
            match command:
                case Load():
                    return self._load(command)
                case Subgroup(size):
                    return self._join_subgroup(size, f"subgroup {next(self._subgroups)}")
                case Probe(name, arguments):
                    return self.control.all_gather(probes.BY_NAME[name](self.runner, *arguments))
            return self.runner.execute(command)

    def _load(self, command: Load) -> None:
        with self.control.together():
            if self.rank:
                self.options = EngineOptions(**command.options)
            config = ModelConfig(self.options, command.arch) if self.rank else self.config
        with progress_bar("Loading layers", shown=not self.rank) as advance:
            self.runner = ModelRunner(config, self._member, self.control, advance)
        self._cleanup.callback(self.runner.close)

    def _join_subgroup(self, size: int, name: str) -> "Executor | None":
        if self.rank >= size:
            return None
        executor = Executor(self._member.among(range(size), name), self.control.timeout.total_seconds())
        return executor.serve() if self.rank else executor
