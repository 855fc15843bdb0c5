"""Random batches over shared pages, with their attention worked out sequence by sequence."""

from random import Random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ringattn.attention.work_list import Entries, Readers, WorkList, build_work_list
from ringattn.kv_cache.pool import PageShape, empty_pages
from ringattn.ops.encoding import Encoding
from ringattn.ops.transfer import IndexBuffer


class Batch(NamedTuple):
    readers: Readers
    entries: Entries
    tables: list[list[int]]


def random_batch(random, page_size, sequences, most_tokens, longest=300):
    """Each sequence shares some full pages with the one before it, and then has its own."""
    numbers = iter(
        random.sample(range(sequences * (longest + most_tokens)), sequences * (longest + most_tokens))
    )
    positions, shared, tables, entries = [], [], [], []
    for reader in range(sequences):
        full = positions[-1].start // page_size if positions else 0
        shared.append(random.choice([0, full, random.randint(0, full)]))
        start = random.randint(shared[-1] * page_size, longest)
        positions.append(range(start, start + random.choice([1, random.randint(1, most_tokens)])))
        blocks = range(shared[-1], positions[-1][-1] // page_size + 1)
        entries += [(reader, block, next(numbers)) for block in blocks]
        tables.append(
            (tables[-1][: shared[-1]] if tables else []) + [page for *_, page in entries[-len(blocks) :]]
        )
    dense = {page: index for index, page in enumerate(sorted(page for *_, page in entries))}
    readers, blocks, pages = np.array([(reader, block, dense[page]) for reader, block, page in entries]).T
    tables = [[dense[page] for page in table] for table in tables]
    return Batch(Readers(positions, shared, page_size), Entries(readers, blocks, pages), tables)


def numba_kernel(heads, kv_heads, dim, dtype):
    from ringattn.attention.backends import cpu  # here, since a GPU's host need not have numba

    return cpu.paged_kernel(heads, kv_heads)


def kernel_error(make_kernel, seed, page_size, group, dim, dtype, quantized=False, window=None, device="cpu"):
    """The largest difference from torch's attention. Unwritten slots hold NaN, and the lists are padded."""
    batch, kv_heads = random_batch(Random(seed), page_size, 4, 9), 2
    heads, rows = group * kv_heads, sum(map(len, batch.readers.positions))
    encoding, device = Encoding(dtype, quantized), torch.device(device)
    torch.manual_seed(seed)
    q = torch.randn(rows, heads + 2, dim).to(device, dtype)[:, :heads]
    pool = empty_pages(
        len(batch.entries.pages), PageShape(1, page_size, range(kv_heads), dim), encoding, device
    )
    pool.copy_(encoding.encode(torch.randn(*pool.shape[:4], dim).to(dtype)))
    expected = []
    for table, new, queries in zip(
        batch.tables, batch.readers.positions, q.split(list(map(len, batch.readers.positions))), strict=True
    ):
        pool[table[-1], new[-1] % page_size + 1 :] = -1 if quantized else torch.nan  # -1 makes a scale NaN
        k, v = encoding.decode(pool[table].flatten(0, 1)[: new.stop]).float().permute(1, 2, 0, 3)
        distance = (torch.tensor(new)[:, None] - torch.arange(new.stop)).to(device)
        mask = (distance >= 0) & (distance < (window or new.stop))
        queries = queries.float().transpose(0, 1)
        out = F.scaled_dot_product_attention(queries, k, v, mask, scale=0.2, enable_gqa=True)
        scores = (queries @ k.repeat_interleave(group, 0).mT * 0.2).masked_fill(~mask, -torch.inf)
        expected.append(torch.cat((out, scores.logsumexp(-1, keepdim=True)), -1).transpose(0, 1))

    kernel = make_kernel(heads, kv_heads, dim, dtype)
    work = build_work_list(batch.readers, batch.entries, window, kernel.split)
    padded = IndexBuffer([len(array) + 10 for array in work], device)
    padded.fill(work)
    return float(
        (kernel.attend(q, pool, WorkList(*padded.tensors), window, 0.2) - torch.cat(expected)).abs().max()
    )
