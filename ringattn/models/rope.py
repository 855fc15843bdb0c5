"""RoPE frequencies and tables, as pure functions of the settings and the sequence's length.

The arithmetic is fp32 in the order that checkpoints were trained with. At a million positions one
rounding step in a frequency moves an angle by hundredths of a radian, so more precision is less exact.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringattn.config.rope import ORIGINAL, RopeConfig


def rope_length(rope: RopeConfig, length: int) -> int:
    """A length that stands for all those with the same frequencies as a sequence of `length` tokens.

    Cached keys serve another sequence only if the two have the same RoPE length.
    """
    if rope.type == "dynamic":
        return max(length, rope.max_position_embeddings)
    if rope.type == "longrope" and length > rope.values[ORIGINAL]:
        return rope.values[ORIGINAL] + 1
    return 0


def voids_keys(rope: RopeConfig, length: int) -> bool:
    """Whether an answer that has just reached this length must be prefilled again, with its prompt."""
    return rope.type == "longrope" and length == rope.values[ORIGINAL] + 1


class Angles:
    """Each token's angles, [tokens, rotary_dim / 2] in fp32, from its position and its RoPE length."""

    def __init__(self, rope: RopeConfig) -> None:
        self._dynamic = rope.type == "dynamic"
        self._frequencies = lru_cache(64)(lambda length: frequencies(rope, length).numpy())

    def __call__(self, positions: NDArray[np.integer], rope_lengths: NDArray[np.integer]) -> NDArray:
        if self._dynamic:  # each token of an answer keeps the frequencies of the length that it made
            rope_lengths = np.maximum(rope_lengths, positions + 1)
        lengths, which = np.unique(rope_lengths, return_inverse=True)
        table = np.stack([self._frequencies(length) for length in lengths.tolist() or [0]])
        return positions.astype(np.float32)[:, None] * table[which]


def frequencies(rope: RopeConfig, length: int) -> Tensor:
    """Radians per position for each channel pair of a sequence of `length` tokens: [rotary_dim / 2]."""
    values, dim = rope.values, rope.rotary_dim
    theta, factor = values["rope_theta"], values.get("factor", 1.0)
    if rope.type == "dynamic" and length > rope.max_position_embeddings:
        stretch = factor * torch.tensor(length) / rope.max_position_embeddings - (factor - 1)
        theta = theta * stretch ** (dim / (dim - 2))
    periods = theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    plain = 1.0 / periods

    match rope.type:
        case "linear":
            return plain / factor
        case "proportional":
            plain[int(values["partial_rotary_factor"] * dim // 2) :] = 0
            return plain / factor
        case "longrope":
            stretches = values["long_factor" if length > values[ORIGINAL] else "short_factor"]
            return 1.0 / (torch.tensor(stretches, dtype=torch.float32) * periods)
        case "llama3":
            low, high = values["low_freq_factor"], values["high_freq_factor"]
            turns = values[ORIGINAL] / (2 * math.pi / plain)
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return (1 - kept) * plain / factor + kept * plain
        case "yarn":
            kept = 1 - _yarn_ramp(rope)
            return 1.0 / (factor * periods) * (1 - kept) + plain * kept
    return plain


def _yarn_ramp(rope: RopeConfig) -> Tensor:
    """0 for pairs that turn often within the trained length, rising to 1 for those that hardly turn."""
    values, dim = rope.values, rope.rotary_dim
    first, last = (
        dim * math.log(values[ORIGINAL] / (turns * 2 * math.pi)) / (2 * math.log(values["rope_theta"]))
        for turns in (values["beta_fast"], values["beta_slow"])
    )
    if values["truncate"]:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return ((torch.arange(dim // 2, dtype=torch.float32) - first) / (last - first or 0.001)).clamp(0, 1)


def attention_factor(rope: RopeConfig) -> float:
    values = rope.values
    log_factor = math.log(values.get("factor", 1.0))
    if "attention_factor" in values:
        return values["attention_factor"]
    if rope.type == "longrope":
        return math.sqrt(1 + log_factor / math.log(values[ORIGINAL]))
    if rope.type != "yarn":
        return 1.0
    if "mscale" in values and "mscale_all_dim" in values:
        return (0.1 * values["mscale"] * log_factor + 1) / (0.1 * values["mscale_all_dim"] * log_factor + 1)
    return 0.1 * log_factor + 1


def tables(rope: RopeConfig, angles: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [tokens, 1, rotary_dim], from fp32 `angles` [tokens, rotary_dim / 2].

    The sines carry the rotation's sign: a head turns into `x * cos + swap_halves(x) * sin`.
    """
    scale = attention_factor(rope)
    cos, sin = (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)
    return torch.cat((cos, cos), -1)[:, None], torch.cat((-sin, sin), -1)[:, None]
