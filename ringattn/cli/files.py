"""Users' text files, as they are really saved."""

import json
import sys
from pathlib import Path

from ringattn.errors import InputError


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """A file, or stdin for "-", with Unix line ends. UTF-8 unless a BOM or `encoding` says otherwise."""
    name = "Standard input" if str(path) == "-" else path
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else Path(path).read_bytes()
        # The standard library's one function that maps each BOM to its codec happens to live in json.
        text = data.decode(encoding or json.detect_encoding(data[:4].ljust(4)))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}.") from None
    except UnicodeError as error:
        raise InputError(
            f"{name} is a binary file or has another encoding ({error}). "
            "If it is text, name its encoding, as in --encoding cp1252."
        ) from None
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes: it is a binary file, or needs --encoding.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_document(path: str, encoding: str | None) -> str:
    text = read_text(path, encoding)
    if not text.strip():
        raise InputError(f"{'Standard input' if path == '-' else path} holds no text.")
    return text
