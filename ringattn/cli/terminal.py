"""A document can make a model write escape codes, which a terminal would obey."""

from typing import TextIO

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def harmless(text: str, stream: TextIO) -> str:
    """With control characters spelled out for a terminal, and unchanged for a pipe or a file."""
    return text.translate(_ESCAPES) if stream.isatty() else text
