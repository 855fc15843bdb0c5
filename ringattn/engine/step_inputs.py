"""What the decoder needs of a step besides its attention: built on the host, and sent in one copy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringattn.attention.work_list import Ints
from ringattn.engine.commands import Append
from ringattn.kv_cache.pool import PagePool, Writes
from ringattn.models import rope
from ringattn.models.decoder import Attention, Decoder


class StepInputs[Array](NamedTuple):
    tokens: Array
    angles: Array  # the bits of fp32 [tokens, rotary_dim / 2]
    write_pages: Array
    write_offsets: Array
    output_rows: Array  # the tokens whose final hidden states are wanted


class HostInputs(NamedTuple):
    arrays: StepInputs[Ints]
    offloaded_writes: list[tuple[slice, slice]]


class StepModel:
    """The decoder and the pool, as both kinds of step use them."""

    def __init__(self, decoder: Decoder, pool: PagePool) -> None:
        self.decoder, self.pool = decoder, pool
        self._angles = rope.Angles(decoder.arch.rope)

    def inputs(
        self, tokens: Ints, positions: Ints, rope_lengths: Ints, pages: Ints, output_rows: Sequence[int]
    ) -> HostInputs:
        """`pages` are where each token's KV goes, in this rank's pool."""
        offsets = positions % self.pool.shape.page_size
        write_pages, offloaded = self.pool.plan_writes(pages, offsets)
        angles = self._angles(positions, rope_lengths).view(np.int32).ravel()
        return HostInputs(StepInputs(tokens, angles, write_pages, offsets, np.array(output_rows)), offloaded)

    def forward(self, inputs: StepInputs[Tensor], attention: Attention, read: bool, split: bool) -> Tensor:
        """Final hidden states at the output rows. Unless they are `read`, the last layer only stores KV."""
        angles = inputs.angles.view(torch.float32).view(len(inputs.tokens), -1)
        cos, sin = rope.tables(self.decoder.arch.rope, angles, self.pool.encoding.dtype)
        rows = inputs.output_rows if read else None
        return self.decoder.forward(inputs.tokens, cos, sin, attention, rows, split)


def writes_of(inputs: StepInputs[Tensor], offloaded: list[tuple[slice, slice]]) -> Writes:
    return Writes(inputs.write_pages.long(), inputs.write_offsets.long(), offloaded)


class OutputRows(NamedTuple):
    """This rank's tokens that are read: the last ones of each append that samples, and then the scored."""

    rows: list[int]
    sampled: int
    scored: list[list[int]]  # for each append, the indices among its targets of those that this rank scores


def output_rows(appends: Sequence[Append], runs: Sequence[list[range]]) -> OutputRows:
    """`runs` are the positions of each append that this rank runs. Their tokens stand in that order."""
    last_rows: list[int] = []
    scored_rows, scored, first_row = [], [], 0
    for append, own in zip(appends, runs, strict=True):
        indices = []
        if append.targets:
            positions = (position for run in own for position in run)
            for row, position in enumerate(positions, first_row):
                if 0 <= (index := position - append.start - append.first_scored) < len(append.targets):
                    scored_rows.append(row)
                    indices.append(index)
        scored.append(indices)
        first_row += sum(map(len, own))
        last_rows += range(first_row - append.sampled, first_row)
    return OutputRows(last_rows + scored_rows, len(last_rows), scored)
