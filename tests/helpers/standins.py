"""CPU stand-ins for the CUDA kernels, each with that kernel's layout, mask alignment and empty rows."""

import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves


def _attend(q, k, v, causal, scale, top_left, no_key_lse):
    """[batch, heads, tokens, dim] in and out."""
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.shape[2] and k.shape[2], "an empty operand gives undefined results"
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.mT * (scale or q.shape[-1] ** -0.5)
    if causal:
        diagonal = 0 if top_left else k.shape[2] - q.shape[2]
        scores.masked_fill_(~torch.ones_like(scores, dtype=torch.bool).tril(diagonal), -torch.inf)
    lse = scores.logsumexp(-1).nan_to_num(neginf=no_key_lse)
    return (scores.softmax(-1).nan_to_num() @ v).to(q.dtype), lse


def _tokens_first(q, k, v, causal, scale, no_key_lse):
    assert q.dtype in (torch.float16, torch.bfloat16)
    out, lse = _attend(*(x.transpose(1, 2) for x in (q, k, v)), causal, scale, False, no_key_lse)
    return out.transpose(1, 2), lse


def flash2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, return_attn_probs=False):
    out, lse = _tokens_first(q, k, v, causal, softmax_scale, torch.inf)
    return (out, lse, None) if return_attn_probs else out


def flash3(q, k_cache, v_cache, k=None, v=None, softmax_scale=None, causal=False, return_softmax_lse=False):
    assert k is None and v is None
    out, lse = _tokens_first(q, k_cache, v_cache, causal, softmax_scale, -torch.inf)
    return (out, lse, None, None) if return_softmax_lse else out


def flash4(q, k, v, qv=None, softmax_scale=None, causal=False, return_lse=False):
    assert qv is None
    out, lse = _tokens_first(q, k, v, causal, softmax_scale, -torch.inf)
    return out, lse if return_lse else None


def aten_flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    assert q.dtype in (torch.float16, torch.bfloat16)
    return *_attend(q, k, v, is_causal, scale, False, torch.inf), None


def aten_cudnn(q, k, v, bias, wants_lse, dropout_p=0.0, is_causal=False, debug_mask=False, *, scale=None):
    assert k.shape[2] > 1 and wants_lse
    out, lse = _attend(q, k, v, is_causal, scale, True, torch.nan)
    return out, lse[..., None], None


def aten_efficient(q, k, v, bias, wants_lse, dropout_p=0.0, is_causal=False, *, scale=None):
    assert q.shape[1] == k.shape[1] and wants_lse, "it knows no grouped heads"
    out, lse = _attend(q, k, v, is_causal, scale, True, torch.nan)
    return out, F.pad(lse, (0, -q.shape[2] % 32), value=torch.nan), None


def install(monkeypatch):
    for module, functions in {
        "flash_attn": {"flash_attn_func": flash2},
        "flash_attn_interface": {"flash_attn_with_kvcache": flash3},
        "flash_attn.cute": {"flash_attn_func": flash4},
    }.items():
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**functions))
    monkeypatch.setitem(sys.modules, "flash_attn_3", None)
    for name, function in (("flash", aten_flash), ("efficient", aten_efficient)):
        monkeypatch.setattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention", function)
    monkeypatch.setattr(torch, "_scaled_dot_product_cudnn_attention", aten_cudnn)


class Graph(TorchDispatchMode):
    """As a CUDA graph, it replays the same operations on the same memory, and runs no Python of the model."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def reset(self):
        self.calls = []


def recorded(function):
    """Makes a function that is no torch operation count as one in a `Graph`."""

    def call(*args):
        graph = _get_current_dispatch_mode()
        with _disable_current_modes():
            result = function(*args)
        if isinstance(graph, Graph):
            graph.calls.append((function, args, {}, result))
        return result

    return call


def replay_wrongly(replay):
    def call(graph):
        replay(graph)
        graph.calls[-1][-1].add_(1)

    return call


def install_graphs(monkeypatch):
    """Returns the list in which graphs appear."""
    graphs = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.append(Graph()) or graphs[-1])
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, pool, capture_error_mode: graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    return graphs
