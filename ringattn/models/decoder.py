"""One Llama-style decoder for every supported family. It never hears of the cache."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ringattn.config.architecture import Architecture
from ringattn.models.loader import EMBEDDING, HEAD
from ringattn.models.parallel import Groups, Head, Mlp
from ringattn.models.weights import FINAL_NORM, Weights
from ringattn.ops.linear import make_linear
from ringattn.ops.pointwise import Pointwise


class Attention(Protocol):
    def store(self, layer: int, kv: Tensor) -> None:
        """Keep the new tokens' rotated keys and values: [tokens, 2, kv_heads, dim]."""

    def attend(self, layer: int, q: Tensor) -> Tensor:
        """The output for the new tokens' rotated queries: [tokens, heads, dim]."""


class Layer:
    def __init__(
        self, arch: Architecture, weights: Weights, prefix: str, ops: Pointwise, groups: Groups
    ) -> None:
        self._arch, self._ops, self._reduce = arch, ops, groups.tensor.all_reduce
        self.input_norm = weights.whole(f"{prefix}input_layernorm.weight")
        self._mlp_norm = weights.whole(f"{prefix}post_attention_layernorm.weight")
        # Qwen3 normalises each head of q and k.
        self._head_norms = [
            weights.whole(f"{prefix}self_attn.{x}_norm.weight") for x in "qk" if arch.family == "qwen3"
        ]
        self._qkv, self._output = (
            make_linear(*weights.projection(prefix, role)) for role in ("qkv", "output")
        )
        self._mlp = Mlp(
            weights.projection(prefix, "gate_up"), weights.projection(prefix, "down"), ops, groups
        )

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotated queries and keys, and values: [tokens, heads + 2 kv_heads, dim]."""
        arch, rotated = self._arch, self._arch.heads + self._arch.kv_heads
        qkv = self._qkv(x).view(x.shape[0], -1, arch.head_dim)
        for weight, heads in zip(
            self._head_norms, (slice(arch.heads), slice(arch.heads, rotated)), strict=False
        ):
            qkv[:, heads] = self._ops.norm(qkv[:, heads], weight, arch.norm_eps)
        self._ops.rotate(qkv, cos, sin, rotated)
        return qkv

    def mix(
        self, attended: Tensor, residual: Tensor, next_norm: Tensor, split: bool
    ) -> tuple[Tensor, Tensor]:
        """All that follows attention. Returns the residual, and that under `next_norm`."""
        add_norm, eps = self._ops.add_norm, self._arch.norm_eps
        residual, x = add_norm(residual, self._reduce(self._output(attended)), self._mlp_norm, eps)
        return add_norm(residual, self._mlp(x, split), next_norm, eps)


class Decoder:
    def __init__(
        self,
        whole: Architecture,
        weights: Weights,
        pointwise: Pointwise,
        groups: Groups,
        on_layer: Callable[[int, int], None],
    ) -> None:
        self.arch = arch = whole.sliced(groups.tensor.size)
        self._pointwise, self._group = pointwise, groups.tensor
        self._embedding, self._final_norm = weights.vocabulary(EMBEDDING), weights.whole(FINAL_NORM)
        self._first_token = weights.share(whole.vocab_size).start
        head = self._embedding if arch.tied_embeddings else weights.vocabulary(HEAD)
        self.logits = Head(head, whole.vocab_size, groups)
        self._layers = []
        for index in range(arch.layers):
            self._layers.append(Layer(arch, weights, f"model.layers.{index}.", pointwise, groups))
            on_layer(index + 1, arch.layers)
        self.weight_bytes = weights.bytes_read

    def forward(
        self, tokens: Tensor, cos: Tensor, sin: Tensor, attention: Attention, rows: Tensor | None, split: bool
    ) -> Tensor:
        """Final hidden states of the tokens at `rows`. With None, the last layer only stores its KV.

        With `split`, every rank of the ring runs these same tokens, and they share the MLP's work.
        """
        arch, last = self.arch, self._layers[-1]
        residual = self._embed(tokens)
        x = self._pointwise.norm(residual, self._layers[0].input_norm, arch.norm_eps)
        for index, layer in enumerate(self._layers):
            qkv = layer.project(x, cos, sin)
            attention.store(index, qkv[:, arch.heads :].view(-1, 2, arch.kv_heads, arch.head_dim))
            if layer is last and rows is None:
                return residual[:0]
            attended = attention.attend(index, qkv[:, : arch.heads]).flatten(1)
            if layer is not last:
                residual, x = layer.mix(attended, residual, self._layers[index + 1].input_norm, split)
        return last.mix(attended[rows], residual[rows], self._final_norm, split)[1]

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._embedding[tokens]
        rows = tokens - self._first_token
        held = rows.clamp(0, len(self._embedding) - 1)
        return self._group.all_reduce(self._embedding[held] * (held == rows)[:, None])
