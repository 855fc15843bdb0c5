"""What a model and a context need, worked out from the config alone."""

from dataclasses import replace
from typing import Any

import torch

from ringattn.config.model import ModelConfig
from ringattn.config.options import parse_size
from ringattn.config.tools import CARDS, PlanOptions
from ringattn.engine.sizing import RUNTIME_BYTES, Sizing, check_mesh, tensor_parallel_choices
from ringattn.ops.dtypes import pick_dtype

_MOST_HOSTS = 128


class Planner:
    def __init__(self, config: ModelConfig, options: PlanOptions, context: int) -> None:
        self._config, self._options, self._context = config, options, context
        self._device = torch.device("cpu" if config.options.device == "cpu" else "cuda")
        self._card = CARDS.get(options.device_memory.lower())
        self._memory = parse_size(self._card.memory if self._card else options.device_memory)

    def plan(self) -> dict[str, Any]:
        engine = self._config.options
        ways, ranks = engine.tensor_parallel, engine.ranks or engine.tensor_parallel
        check_mesh(self._config.arch, ways, ranks, min(ranks, self._options.gpus_per_host))
        sizing = self._sizing(ranks, ways)
        resident, capacity = self._capacity(sizing)
        needed = -(-sizing.chunking.blocks(self._context) // sizing.ranks)  # pages of the fullest rank
        parts = {
            "weight_bytes_per_rank": sizing.weight_bytes,
            "kv_bytes_per_rank": (min(needed, resident) if engine.kv_offload else needed) * sizing.page_bytes,
            "workspace_bytes_per_rank": sizing.workspace_bytes,
            "runtime_bytes_per_rank": RUNTIME_BYTES[self._device.type],
        }
        return {
            "model": engine.model,
            "context": self._context,
            "max_model_len": self._config.max_model_len,
            "ranks": ranks,
            "tensor_parallel": ways,
            "device_memory_bytes": self._memory,
            "kv_bytes_per_token": sizing.kv_token_bytes * ways,
            "kv_bytes": sizing.kv_token_bytes * ways * self._context,
            **parts,
            "peak_bytes_per_rank": sum(parts.values()),
            "offloaded_bytes_per_rank": needed * sizing.page_bytes - parts["kv_bytes_per_rank"],
            "fits": needed <= capacity,
            "longest_context": _longest(sizing, capacity),
            "documents_at_once": capacity // needed,
            "fewest": self._fewest(),
            "projection": self._projection(sizing, ranks),
        }

    def _sizing(self, ranks: int, ways: int) -> Sizing:
        arch, options = self._config.arch, replace(self._config.options, tensor_parallel=ways)
        dtype = pick_dtype(options.dtype, arch.stored_dtype, self._device)
        return Sizing(arch, options, ranks // ways, self._device.type, dtype.itemsize)

    def _capacity(self, sizing: Sizing) -> tuple[int, int]:
        """Pages that a rank can hold on its device, and in all."""
        options = sizing.options
        budget = sizing.kv_budget(self._memory - RUNTIME_BYTES[self._device.type] - sizing.weight_bytes)
        if options.kv_cache_memory is not None:
            budget = min(budget, parse_size(options.kv_cache_memory))
        on_host = (
            parse_size(options.kv_offload_memory or self._options.host_memory)
            if options.kv_offload and budget
            else 0
        )
        return (
            budget // sizing.page_bytes,
            budget // sizing.page_bytes + on_host // sizing.page_bytes,
        )

    def _fewest(self) -> dict[str, int] | None:
        """Whole hosts past the first, and as little tensor parallelism as will do."""
        per_host, given = self._options.gpus_per_host, self._config.options.tensor_parallel
        for ranks in [*range(1, per_host), *range(per_host, _MOST_HOSTS * per_host + 1, per_host)]:
            for ways in [given] if given > 1 else tensor_parallel_choices(self._config.arch):
                if min(ranks, per_host) % ways == 0:
                    sizing = self._sizing(ranks, ways)
                    if _longest(sizing, self._capacity(sizing)[1]) >= self._context:
                        return {"ranks": ranks, "tensor_parallel": ways, "hosts": -(-ranks // per_host)}
        return None

    def _projection(self, sizing: Sizing, ranks: int) -> dict[str, Any] | None:
        options, card = self._options, self._card
        tflops = options.tflops or (card and card.tflops)
        within_host = card and ranks <= options.gpus_per_host
        link = options.link_gb_per_s or (card.link_gb_per_s if card and within_host else 25)
        if not tflops:
            return None
        # A parcel takes as long to send as to attend to when a rank has this many new tokens.
        query = sizing.local.heads * sizing.local.head_dim
        hiding = (
            round(tflops * 1e12 * sizing.kv_row_bytes / (4 * query * link * 1e9)) if sizing.ranks > 1 else 0
        )
        chunk = min(sizing.chunking.chunk_tokens, self._context) / sizing.ranks
        return {
            "assumed_tflops": tflops,
            "assumed_link_gb_per_s": link,
            "ttft_s": sizing.flops(range(self._context)) / (ranks * tflops * 1e12),
            "link_hides": chunk >= hiding,
            "chunk_size_to_hide": hiding,
        }


def _longest(sizing: Sizing, pages_per_rank: int) -> int:
    return pages_per_rank * sizing.ranks * sizing.chunking.block_size
