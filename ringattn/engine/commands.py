"""What rank 0 tells the others. Commands are typed data, and travel as MessagePack."""

from typing import Any

import msgspec
import numpy as np

from ringattn.config.architecture import Architecture
from ringattn.errors import InputError, RequestError
from ringattn.kv_cache.allocator import Pages


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Load(_Message, frozen=True):
    options: dict[str, Any]
    arch: Architecture


class Append(msgspec.Struct, frozen=True, array_like=True):
    """New tokens at the end of one sequence."""

    start: int
    tokens: list[int]
    # Its page table, up to the new tokens' page: so many pages of the append before it, and then its own.
    shared_pages: int
    own_pages: bytes
    rope_length: int
    sampled: int  # the logits of so many of the last tokens are wanted
    targets: list[int]  # tokens to score: those that follow the new ones from index `first_scored` on
    first_scored: int
    top: int  # likeliest alternatives to list with each score

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.tokens))


class ForwardBatch(_Message, frozen=True):
    """One step. It is complete in itself: a model runner remembers no sequence."""

    appends: list[Append]
    page_copies: list[tuple[int, int]]  # source and target, to be made first and in order
    rotates: bool  # one sequence's chunk is spread over the ranks; otherwise each rank runs every token
    sparse: bool


class Save(_Message, frozen=True):
    folder: str
    pages: bytes
    length: int
    salt: int


class Restore(_Message, frozen=True):
    folder: str
    pages: bytes
    positions: tuple[int, int]  # to fill; the pages before them are shared, and hold their KV already
    parts: list[dict[str, Any]]
    salt: int


class Digest(_Message, frozen=True):
    """Asks for a hash of each weight tensor."""


class Report(_Message, frozen=True):
    """Asks each rank for its figures, which also proves that it is alive."""


class Probe(_Message, frozen=True):
    """A benchmark's work for every rank: a function of `probes`, by name."""

    name: str
    arguments: list[int]


class Subgroup(_Message, frozen=True):
    """The first `size` ranks form another executor until that closes. The rest wait."""

    size: int


class Reply(_Message, frozen=True):
    """Ends a call that every rank of a script made, with rank 0's result or its error."""

    value: Any
    error: str | None = None
    blames_input: bool = True

    @classmethod
    def of_error(cls, error: InputError | RequestError) -> "Reply":
        message = str(error).encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
        return cls(None, message, isinstance(error, InputError))

    def result(self) -> Any:
        if self.error is not None:
            raise InputError(self.error) if self.blames_input else RequestError(self.error)
        return self.value


class Close(_Message, frozen=True):
    pass


Command = Load | ForwardBatch | Save | Restore | Digest | Report | Probe | Subgroup | Reply | Close


def encode(command: Command) -> bytes:
    try:
        return msgspec.msgpack.encode(command)
    except (OverflowError, UnicodeEncodeError) as error:  # a number past 64 bits, or a path that is not UTF-8
        raise InputError(f"An option or a path cannot be sent to the other ranks: {error}.") from None


def decode(message: bytes) -> Command:
    return msgspec.msgpack.decode(message, type=Command)


def pages_from(data: bytes) -> Pages:
    return np.frombuffer(data, np.int32)
