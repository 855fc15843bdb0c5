"""CUDA graphs, without which a decode step waits for Python to launch its many small kernels."""

from collections.abc import Callable

import torch
from torch import Tensor


class Graph:
    """A function whose inputs stay at fixed addresses, captured once and checked against itself."""

    def __init__(self, function: Callable[[], Tensor], memory: object) -> None:
        """Graphs that never run at once can share a `memory` from `torch.cuda.graph_pool_handle`."""
        expected = function()  # also compiles, which a capture must not do
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool=memory, capture_error_mode="thread_local"):  # type: ignore[arg-type]
            self._output = function()
        self._expected: Tensor | None = expected

    def check(self) -> None:
        """Apart from the capture, since a replay waits for every rank, and one may have failed to capture."""
        expected, self._expected = self._expected, None
        assert expected is not None, "a graph is checked once"
        error = float(((self.replay() - expected).abs() / (1 + expected.abs())).max())
        if not error < 0.05:
            raise ArithmeticError(f"a replay differs from its function by {error:.2g}")

    def replay(self) -> Tensor:
        """The result lasts until any graph of this memory is replayed."""
        self._graph.replay()
        return self._output

    def close(self) -> None:
        self._graph.reset()
