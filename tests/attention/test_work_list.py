from collections import Counter
from random import Random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ringattn.attention.work_list import ITEM_FIELDS, Entries, Readers, Split, build_work_list
from tests.helpers.pages import random_batch


@settings(max_examples=200)
@given(
    seed=st.integers(),
    page_size=st.sampled_from([1, 3, 16, 200]),
    sequences=st.integers(1, 9),
    most_tokens=st.sampled_from([1, 7]),
    window=st.none() | st.integers(1, 400),
    split=st.builds(Split, st.integers(1, 20), st.integers(1, 30)),
    ranks=st.integers(1, 3),
)
def test_each_row_reads_each_visible_page_once(seed, page_size, sequences, most_tokens, window, split, ranks):
    readers, entries, tables = random_batch(Random(seed), page_size, sequences, most_tokens, longest=700)
    mine = entries.where(entries.pages % ranks == 0)
    work = build_work_list(readers, mine, window, split)
    rows = [
        (position, table) for new, table in zip(readers.positions, tables, strict=True) for position in new
    ]

    read, partials = Counter(), [[] for _ in rows]
    for first_row, count, first_entry, pages, first_partial in work.items.reshape(-1, ITEM_FIELDS):
        assert 0 < count <= split.rows and pages > 0
        for row in range(first_row, first_row + count):
            partials[row].append(first_partial + row - first_row)
            for entry in range(first_entry, first_entry + pages):
                block = work.page_starts[entry] // page_size
                if block <= rows[row][0] // page_size:  # later ones are masked
                    assert rows[row][1][block] == work.pages[entry]
                    read[row, block] += 1
    for row, (position, table) in enumerate(rows):
        oldest = max(0, position - window + 1) if window else 0
        visible = range(oldest // page_size, position // page_size + 1)
        assert all(read[row, block] == 1 for block in visible if table[block] % ranks == 0)
        first, count = work.partial_spans[2 * row : 2 * row + 2]
        assert work.partials[first : first + count].tolist() == partials[row]
    capacities = split.capacities(len(rows), len(mine.pages))
    assert all(len(array) <= capacity for array, capacity in zip(work, capacities, strict=True))


def test_a_document_is_read_once_for_all_its_questions_and_split_over_the_cores():
    readers = Readers([range(64_010, 64_011)] * 32, [0] + [1000] * 31, 64)
    entries = Entries(np.r_[[0] * 1000, 0:32], np.r_[0:1000, [1000] * 32], np.arange(1032))
    items = build_work_list(readers, entries, None, Split(rows=32, items=33)).items.reshape(-1, ITEM_FIELDS)
    assert items[:, 3].sum() == 1032 and items[:, 3].max() <= 32


def test_the_capacities_hold_the_deepest_sharing():
    """Each sequence shares one page fewer with the next."""
    readers = Readers(
        [range(1000 * (17 - n), 1000 * (17 - n) + 1) for n in range(16)], [0, *range(16, 1, -1)], 1000
    )
    entries = Entries(np.r_[[0] * 18, 1:16], np.r_[0:18, 16:1:-1], np.arange(33))
    for split in (Split(1, 1), Split(4, 7), Split(32, 33)):
        work = build_work_list(readers, entries, None, split)
        assert all(len(a) <= capacity for a, capacity in zip(work, split.capacities(16, 33), strict=True))
