"""Whole decode steps as CUDA graphs: from the tokens to the logits, with attention and collectives."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.attention.work_list import Ints
from ringattn.distributed.control import Control
from ringattn.distributed.transport import Transport
from ringattn.engine.commands import Append
from ringattn.engine.paged_step import PagedPlan, PagedSteps
from ringattn.engine.sizing import Sizing
from ringattn.engine.step_inputs import StepInputs
from ringattn.ops.graphs import Graph
from ringattn.ops.transfer import IndexBuffer

log = logging.getLogger(__name__)


class _Captured(NamedTuple):
    inputs: IndexBuffer
    graph: Graph
    bytes_sent: list[int]  # by each transport in one replay


class DecodeGraphs:
    """One graph for each power of two of tokens. A step is padded to the next."""

    def __init__(self, steps: PagedSteps, sizing: Sizing, transports: list[Transport]) -> None:
        self._steps, self._sizing, self._transports = steps, sizing, transports
        self._captured: dict[int, _Captured] = {}  # by size, rising

    def capture(self, control: Control, max_model_len: int) -> None:
        """All ranks call this together, while their pools are empty. Either all get graphs, or none."""
        memory, most = torch.cuda.graph_pool_handle(), self._sizing.graph_tokens
        sizes = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
        for size in reversed(sizes):  # the largest first, so that the others fit in its memory
            if not (
                _on_all_ranks(control, self._capture, size, max_model_len, memory)
                and _on_all_ranks(control, self._captured[size].graph.check)
            ):
                self.close()
                return
        self._captured = dict(sorted(self._captured.items()))

    def replay(self, plan: PagedPlan) -> Tensor | None:
        """The logits of the output rows. None if no graph serves this step.

        All ranks must decide alike, since a graph's collectives have padded sizes.
        """
        tokens = len(plan.arrays[0])
        size = next((size for size in self._captured if size >= tokens), None)
        if size is None or plan.offloads or any(plan.output_rows.scored):
            return None
        inputs, graph, bytes_sent = self._captured[size]
        inputs.fill(self._padded(plan, size))
        for transport, count in zip(self._transports, bytes_sent, strict=True):
            transport.partial_bytes_sent += count
        return graph.replay()[: plan.output_rows.sampled]

    def close(self) -> None:
        """NCCL cannot end a communicator while a graph holds its collectives."""
        for captured in self._captured.values():
            captured.graph.close()
        self._captured = {}

    def _capture(self, size: int, max_model_len: int, memory: object) -> None:
        steps, pool = self._steps, self._steps.model.pool
        pages = min(pool.resident, size * self._sizing.chunking.blocks(max_model_len))
        angles = size * self._sizing.arch.rope.rotary_dim // 2
        work = steps.kernel.split.capacities(size, pages)
        inputs = IndexBuffer(
            [*StepInputs(size, angles, size, size, size), *work * len(steps.windows)], pool.device
        )
        # A few real tokens in the first page, so that the check of the replay means something.
        tokens = list(range(min(size, pool.shape.page_size, self._sizing.arch.vocab_size)))
        sample = Append(0, tokens, 0, np.int32(0).tobytes(), 0, 1, [], 0, 0)
        inputs.fill(self._padded(steps.plan([sample]), size))
        bytes_sent: list[int] = []

        def forward() -> Tensor:
            before = [transport.partial_bytes_sent for transport in self._transports]
            output = steps.model.decoder.logits(steps.forward(inputs.tensors, True, [], []), split=True)
            bytes_sent[:] = [
                each.partial_bytes_sent - old for each, old in zip(self._transports, before, strict=True)
            ]
            return output

        self._captured[size] = _Captured(inputs, Graph(forward, memory), bytes_sent)

    def _padded(self, plan: PagedPlan, size: int) -> list[Ints]:
        """Zeros pad everything harmlessly, except the pages that are written."""
        count = len(StepInputs._fields)
        inputs = StepInputs(*plan.arrays[:count])
        write_pages = np.full(size, self._steps.model.pool.spare_page)
        write_pages[: len(inputs.write_pages)] = inputs.write_pages
        return [*inputs._replace(write_pages=write_pages), *plan.arrays[count:]]


def _on_all_ranks(control: Control, work: Callable[..., None], *arguments: object) -> bool:
    """Whether `work` has succeeded on every rank."""
    failure = None
    try:
        work(*arguments)
    except (RuntimeError, ArithmeticError) as error:
        failure = str(error)
    failures = [message for message in control.all_gather(failure) if message is not None]
    if failures:
        log.warning("Decode runs without CUDA graphs, because their capture failed: %s", failures[0])
    return not failures
