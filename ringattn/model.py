"""One Llama-style decoder for every supported family. It never hears of ranks or caches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ringattn.architecture import Architecture
from ringattn.checkpoint import TensorReader
from ringattn.kernels.graphs import Graphed
from ringattn.kernels.linear import Linear, make_gated, make_linear
from ringattn.kernels.pointwise import Pointwise

_EMBEDDING, _HEAD, _FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class Attention(Protocol):
    def store(self, layer: int, kv: Tensor) -> None:
        """Keep the new tokens' rotated keys and values: [tokens, 2, kv_heads, dim]."""

    def attend(self, layer: int, q: Tensor) -> Tensor:
        """The output for the new tokens' rotated queries: [tokens, heads, dim]."""


def _projections(arch: Architecture) -> dict[str, tuple[int, dict[str, int]]]:
    """A layer's four products: the inputs of each, and the rows of the stored matrices that it stacks."""
    q, kv, mlp = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim, arch.intermediate_size
    if arch.family == "phi3":
        qkv, gate_up = {"self_attn.qkv_proj": q + 2 * kv}, {"mlp.gate_up_proj": 2 * mlp}
    else:
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        gate_up = {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}
    return {
        "qkv": (arch.hidden_size, qkv),
        "output": (q, {"self_attn.o_proj": arch.hidden_size}),
        "gate_up": (arch.hidden_size, gate_up),
        "down": (mlp, {"mlp.down_proj": arch.hidden_size}),
    }


def tensor_shapes(arch: Architecture) -> dict[str, tuple[int, ...]]:
    """Every tensor that a checkpoint of this architecture holds."""
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (arch.hidden_size,),
        "post_attention_layernorm.weight": (arch.hidden_size,),
    }
    if arch.family == "qwen3":
        layer |= {"self_attn.q_norm.weight": (arch.head_dim,), "self_attn.k_norm.weight": (arch.head_dim,)}
    for role, (inputs, parts) in _projections(arch).items():
        layer |= {f"{name}.weight": (rows, inputs) for name, rows in parts.items()}
        layer |= {f"{name}.bias": (rows,) for name, rows in parts.items() if role in arch.biased}
    shapes = {
        f"model.layers.{index}.{name}": shape for index in range(arch.layers) for name, shape in layer.items()
    }
    shapes |= {_EMBEDDING: (arch.vocab_size, arch.hidden_size), _FINAL_NORM: (arch.hidden_size,)}
    return shapes if arch.tied_embeddings else shapes | {_HEAD: shapes[_EMBEDDING]}


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    mlp_norm: Tensor
    head_norms: tuple[Tensor, Tensor] | None  # Qwen3 normalises each head of q and k
    qkv: Linear
    output: Linear
    gate_up: Linear  # with SwiGLU
    down: Linear


class Model:
    def __init__(
        self,
        arch: Architecture,
        read: TensorReader,
        dtype: torch.dtype,
        pointwise: Pointwise,
        on_layer: Callable[[int, int], None],
    ) -> None:
        self.arch, self._pointwise = arch, pointwise

        def load(*names: str) -> Tensor:
            return torch.cat([read(name).to(dtype) for name in names])

        def load_layer(prefix: str) -> Layer:
            def linear(role: str, parts: dict[str, int]) -> Linear:
                bias = load(*(f"{prefix}{name}.bias" for name in parts)) if role in arch.biased else None
                weight = load(*(f"{prefix}{name}.weight" for name in parts))
                return (
                    make_gated(weight, bias, pointwise.swiglu)
                    if role == "gate_up"
                    else make_linear(weight, bias)
                )

            q_norm, k_norm = f"{prefix}self_attn.q_norm.weight", f"{prefix}self_attn.k_norm.weight"
            return Layer(
                attention_norm=load(f"{prefix}input_layernorm.weight"),
                mlp_norm=load(f"{prefix}post_attention_layernorm.weight"),
                head_norms=(load(q_norm), load(k_norm)) if arch.family == "qwen3" else None,
                **{role: linear(role, parts) for role, (_, parts) in _projections(arch).items()},
            )

        self._embedding, self._final_norm = load(_EMBEDDING), load(_FINAL_NORM)
        self._head = make_linear(self._embedding if arch.tied_embeddings else load(_HEAD))
        self._layers = []
        for index in range(arch.layers):
            self._layers.append(load_layer(f"model.layers.{index}."))
            on_layer(index + 1, arch.layers)
        # All that lies between two attentions depends on the number of tokens alone, so a graph can hold it.
        self._bridges: list[Callable[..., tuple[Tensor, ...]]] = [
            partial(self._bridge, index) for index in range(arch.layers - 1)
        ]

    def capture_graphs(self, most_tokens: int) -> None:
        """Steps of up to `most_tokens` tokens then launch one CUDA graph a layer."""
        arch, like = self.arch, self._final_norm
        shapes = [(arch.heads * arch.head_dim,), (arch.hidden_size,), *[(1, arch.rope.rotary_dim)] * 2]
        examples = [torch.randn(most_tokens, *shape, device=like.device).to(like.dtype) for shape in shapes]
        self._bridges = list(Graphed.of_each(self._bridges, examples))

    def forward(
        self, tokens: Tensor, cos: Tensor, sin: Tensor, attention: Attention, rows: Tensor | None
    ) -> Tensor:
        """Final hidden states of the tokens at `rows`. With None, the last layer only stores its KV."""
        arch, first, last = self.arch, self._layers[0], self.arch.layers - 1
        residual = self._embedding[tokens]
        x = self._pointwise.norm(residual, first.attention_norm, arch.norm_eps)
        qkv = self._project(first, x, cos, sin)
        for index in range(arch.layers):
            attention.store(index, qkv[:, arch.heads :].view(len(qkv), 2, arch.kv_heads, arch.head_dim))
            if index == last and rows is None:
                return residual[:0]
            attended = attention.attend(index, qkv[:, : arch.heads]).flatten(1)
            if index < last:
                residual, qkv = self._bridges[index](attended, residual, cos, sin)
        return self._mix(self._layers[last], attended[rows], residual[rows], self._final_norm)[1]

    def _bridge(
        self, index: int, attended: Tensor, residual: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From a layer's attention output to the next layer's residual and rotated qkv."""
        following = self._layers[index + 1]
        residual, x = self._mix(self._layers[index], attended, residual, following.attention_norm)
        return residual, self._project(following, x, cos, sin)

    def _project(self, layer: Layer, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """[tokens, heads + 2 kv_heads, dim]"""
        arch, ops = self.arch, self._pointwise
        rotated = arch.heads + arch.kv_heads
        qkv = layer.qkv(x).view(len(x), -1, arch.head_dim)
        if layer.head_norms:
            parts = qkv[:, : arch.heads], qkv[:, arch.heads : rotated]
            for part, weight in zip(parts, layer.head_norms, strict=True):
                part.copy_(ops.norm(part, weight, arch.norm_eps))
        ops.rotate(qkv, cos, sin, rotated)
        return qkv

    def _mix(
        self, layer: Layer, attended: Tensor, residual: Tensor, next_norm: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The rest of a layer after its attention: the residual, and that under `next_norm`."""
        ops, eps = self._pointwise, self.arch.norm_eps
        residual, x = ops.add_norm(residual, layer.output(attended), layer.mlp_norm, eps)
        return ops.add_norm(residual, layer.down(layer.gate_up(x)), next_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()
