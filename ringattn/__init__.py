"""Exact long-context inference with the KV cache sharded over a ring of ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ringattn.errors import InputError, RequestError, RingError

if TYPE_CHECKING:
    from ringattn.attention.api import ring_attention, shard, unshard
    from ringattn.documents.store import Document
    from ringattn.engine.outputs import Completion
    from ringattn.llm import LLM

__all__ = [
    "LLM",
    "Completion",
    "Document",
    "InputError",
    "RequestError",
    "RingError",
    "ring_attention",
    "shard",
    "unshard",
]

_HOMES = {
    "LLM": "llm",
    "Completion": "engine.outputs",
    "Document": "documents.store",
    "ring_attention": "attention.api",
    "shard": "attention.api",
    "unshard": "attention.api",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `ringattn --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'ringattn' has no attribute {name!r}")
    return getattr(import_module(f"ringattn.{_HOMES[name]}"), name)
