"""Which tensors a checkpoint holds, and the slice of each that one tensor-parallel rank reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from ringattn.config.architecture import Architecture
from ringattn.models.loader import EMBEDDING, HEAD, TensorReader

FINAL_NORM = "model.norm.weight"


class Projection(NamedTuple):
    """One of a layer's four products."""

    inputs: int
    matrices: dict[str, list[int]]  # the stored ones that it stacks, each with the rows of its own blocks
    sums: bool  # tensor-parallel ranks split its inputs, and add their results; else they split its rows


def projections(arch: Architecture) -> dict[str, Projection]:
    q, kv, mlp = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim, arch.intermediate_size
    if arch.family == "phi3":
        qkv, gate_up = {"self_attn.qkv_proj": [q, kv, kv]}, {"mlp.gate_up_proj": [mlp, mlp]}
    else:
        qkv = {"self_attn.q_proj": [q], "self_attn.k_proj": [kv], "self_attn.v_proj": [kv]}
        gate_up = {"mlp.gate_proj": [mlp], "mlp.up_proj": [mlp]}
    return {
        "qkv": Projection(arch.hidden_size, qkv, sums=False),
        "output": Projection(q, {"self_attn.o_proj": [arch.hidden_size]}, sums=True),
        "gate_up": Projection(arch.hidden_size, gate_up, sums=False),
        "down": Projection(mlp, {"mlp.down_proj": [arch.hidden_size]}, sums=True),
    }


def tensor_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (arch.hidden_size,),
        "post_attention_layernorm.weight": (arch.hidden_size,),
    }
    if arch.family == "qwen3":
        layer |= {"self_attn.q_norm.weight": (arch.head_dim,), "self_attn.k_norm.weight": (arch.head_dim,)}
    for role, (inputs, matrices, _) in projections(arch).items():
        layer |= {f"{name}.weight": (sum(blocks), inputs) for name, blocks in matrices.items()}
        layer |= {f"{name}.bias": (sum(blocks),) for name, blocks in matrices.items() if role in arch.biased}
    shapes = {
        f"model.layers.{index}.{name}": shape for index in range(arch.layers) for name, shape in layer.items()
    }
    shapes |= {EMBEDDING: (arch.vocab_size, arch.hidden_size), FINAL_NORM: (arch.hidden_size,)}
    return shapes if arch.tied_embeddings else shapes | {HEAD: shapes[EMBEDDING]}


class Weights:
    """Reads the share of rank `rank` among `ranks`."""

    def __init__(
        self, arch: Architecture, read: TensorReader, dtype: torch.dtype, rank: int, ranks: int
    ) -> None:
        self._arch, self._read, self._dtype, self._rank, self._ranks = arch, read, dtype, rank, ranks
        self.bytes_read = 0

    def share(self, total: int, offset: int = 0) -> slice:
        return slice(*(offset + total * rank // self._ranks for rank in (self._rank, self._rank + 1)))

    def whole(self, name: str) -> Tensor:
        return self._joined([(name, (slice(None),))])

    def vocabulary(self, name: str) -> Tensor:
        return self._joined([(name, (self.share(self._arch.vocab_size),))])

    def projection(self, prefix: str, role: str) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias. A bias that goes into a sum is the first rank's alone."""
        inputs, matrices, sums = projections(self._arch)[role]
        rows = [
            (prefix + name, slice(None) if sums else self.share(block, sum(blocks[:index])))
            for name, blocks in matrices.items()
            for index, block in enumerate(blocks)
        ]
        columns = self.share(inputs) if sums else slice(None)
        weight = self._joined([(f"{name}.weight", (part, columns)) for name, part in rows])
        if role not in self._arch.biased or (sums and self._rank):
            return weight, None
        return weight, self._joined([(f"{name}.bias", (part,)) for name, part in rows])

    def _joined(self, parts: list[tuple[str, tuple[slice, ...]]]) -> Tensor:
        joined = torch.cat([self._read(*part).to(self._dtype) for part in parts])
        self.bytes_read += joined.nbytes
        return joined
