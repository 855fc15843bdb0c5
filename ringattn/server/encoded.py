"""Replies are kept as JSON text from the start. As Python objects, their scores would take ten times more."""

import json
import secrets
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

Bytes = bytes | bytearray

_HOLE = secrets.token_hex(16)  # stands for an `Encoded` while the rest is dumped
_BLOCK = 2**18


@dataclass(frozen=True)
class Encoded:
    """A JSON value in parts. Several replies may share a part, and it is never copied whole."""

    parts: list[Bytes]

    @classmethod
    def string(cls, *pieces: Bytes) -> "Encoded":
        """From pieces of `escaped` text."""
        return cls([b'"', *pieces, b'"'])

    @classmethod
    def array(cls, *runs: Bytes) -> "Encoded":
        """From runs that `add_items` has filled."""
        return cls([b"[", *[part for run in runs if run for part in (b", ", run)][1:], b"]"])


def escaped(text: str) -> bytes:
    return json.dumps(text)[1:-1].encode()


def add_items(run: bytearray, items: list[Any]) -> None:
    if items:
        run += f"{', ' if run else ''}{json.dumps(items)[1:-1]}".encode()


def json_parts(value: Any) -> list[Bytes]:
    """Of a value that may hold `Encoded` ones."""
    holes: list[Encoded] = []

    def leave_hole(encoded: Encoded) -> str:
        holes.append(encoded)
        return _HOLE

    first, *rest = json.dumps(value, default=leave_hole).encode().split(f'"{_HOLE}"'.encode())
    return [first, *(part for hole, after in zip(holes, rest, strict=True) for part in (*hole.parts, after))]


async def in_blocks(parts: Iterable[Bytes]) -> AsyncIterator[bytes]:
    """Few writes for small parts, and bounded ones for large, so that the client sets the pace."""
    block = bytearray()
    for part in parts:
        for start in range(0, len(part), _BLOCK):
            if len(block) >= _BLOCK:
                yield bytes(block)
                block.clear()
            block += part[start : start + _BLOCK]
    if block:
        yield bytes(block)
