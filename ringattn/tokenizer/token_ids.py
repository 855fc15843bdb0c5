"""Long runs of token ids, which are shared and compared without being copied."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Tokens = NDArray[np.int32]

_COMPARED_AT_ONCE = 2**15


def as_tokens(ids: ArrayLike) -> Tokens:
    return np.asarray(ids, np.int32)


@dataclass(frozen=True, eq=False)
class TokenIds:
    """In two parts, so that all questions on a document share its array as their head."""

    head: Tokens
    tail: Tokens

    @classmethod
    def of(cls, head: ArrayLike, tail: ArrayLike = ()) -> "TokenIds":
        return cls(as_tokens(head), as_tokens(tail))

    def __len__(self) -> int:
        return len(self.head) + len(self.tail)

    @property
    def last(self) -> int:
        return int(self.tail[-1] if len(self.tail) else self.head[-1])

    def between(self, start: int, stop: int) -> Tokens:
        """A view, unless it reaches into the tail."""
        split = len(self.head)
        if stop <= split:
            return self.head[start:stop]
        return np.concatenate((self.head[start:], self.tail[max(start - split, 0) : stop - split]))

    def tolist(self) -> list[int]:
        return self.head.tolist() + self.tail.tolist()

    def extended(self, ids: ArrayLike) -> "TokenIds":
        return TokenIds(self.head, np.concatenate((self.tail, as_tokens(ids))))

    def common_length(self, other: "TokenIds") -> int:
        most = min(len(self), len(other))
        heads = min(len(self.head), len(other.head))
        same = heads if self.head is other.head else common_length(self.head, other.head)
        if same < heads:
            return same
        return same + common_length(self.between(same, most), other.between(same, most))


def common_length(first: ArrayLike, second: ArrayLike) -> int:
    """How far two sequences of numbers are equal. The cost follows that length."""
    a, b = np.asarray(first), np.asarray(second)
    most = min(len(a), len(b))
    for start in range(0, most, _COMPARED_AT_ONCE):
        stop = min(start + _COMPARED_AT_ONCE, most)
        differs = a[start:stop] != b[start:stop]
        if differs[index := int(differs.argmax())]:
            return start + index
    return most
