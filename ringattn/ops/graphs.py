"""CUDA graphs, without which a decode step waits for Python to launch its many small kernels."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

log = logging.getLogger(__name__)

Function = Callable[..., tuple[Tensor, ...]]


class Graphed:
    """A function of tensors [tokens, ...] that treats each token alone.

    For few tokens it is replayed, padded to a power of two. Its results then last until the next replay.
    """

    def __init__(self, function: Function, examples: Sequence[Tensor], pool: object) -> None:
        self._function = function
        self._graphs = []
        most = len(examples[0])
        for size in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}):
            inputs = [torch.empty_like(example[:size]).copy_(example[:size]) for example in examples]
            expected = function(*inputs)  # also compiles, which a capture must not do
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
                outputs = function(*inputs)
            graph.replay()
            torch.testing.assert_close(outputs, expected, atol=0.05, rtol=0.05)
            self._graphs.append((size, graph, inputs, outputs))

    @classmethod
    def of_each(cls, functions: Sequence[Function], examples: Sequence[Tensor]) -> Sequence[Function]:
        try:
            pool = torch.cuda.graph_pool_handle()
            return [cls(function, examples, pool) for function in functions]
        except (RuntimeError, AssertionError) as error:
            log.warning("Decode runs without CUDA graphs, because their capture failed: %s", error)
            return functions

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        count = len(arguments[0])
        for size, graph, inputs, outputs in self._graphs:
            if count <= size:
                torch._foreach_copy_([x[:count] for x in inputs], arguments)
                graph.replay()
                return tuple(x[:count] for x in outputs)
        return self._function(*arguments)
