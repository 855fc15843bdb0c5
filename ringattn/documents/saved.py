"""A saved document: a folder with a manifest and the KV's parts. docs/documents.md gives the format."""

import hashlib
import json
import tempfile
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ringattn.documents.drafts import drafted
from ringattn.documents.prefix import DocumentPrefix
from ringattn.engine.commands import Save
from ringattn.engine.executor import Executor
from ringattn.errors import InputError, RequestError
from ringattn.kv_cache.allocator import Pages
from ringattn.kv_cache.files import Part, write_file

MANIFEST = "document.safetensors"
_VERSION = "1"


class Saved(NamedTuple):
    prefix: DocumentPrefix
    parts: list[Part]
    salt: int
    fingerprint: dict[str, Any]  # of the engine that wrote it


def fingerprint(executor: Executor) -> dict[str, Any]:
    """All that KV depends on, apart from the tokens."""
    arch, runner = executor.config.arch, executor.runner
    shape = ("heads", "kv_heads", "head_dim", "norm_eps", "windows")
    return {
        "architecture": json.loads(json.dumps({name: getattr(arch, name) for name in shape})),
        "weights": executor.weights_digest,
        "rope": arch.rope.values,
        "dtype": str(runner.dtype).removeprefix("torch."),
        "kv_cache_dtype": executor.options.kv_cache_dtype,
        "sparse_threshold": executor.options.sparsity,
    }


def check_free(folder: Path) -> None:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists. Choose a new folder, or remove it.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def write(executor: Executor, prefix: DocumentPrefix, pages: Pages, folder: Path) -> None:
    """The folder appears whole or not at all."""
    check_free(folder)
    facts = asdict(prefix) | {"fingerprint": fingerprint(executor)}
    tokens = torch.from_numpy(facts.pop("tokens"))
    facts["salt"] = salt = zlib.crc32(tokens.numpy().tobytes()) >> 2 | 1
    try:
        with drafted(folder) as draft:
            facts["parts"] = executor.run(Save(str(draft), pages.tobytes(), len(tokens), salt))
            tensors = {
                "tokens": tokens,
                "json": torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8),
            }
            metadata = {"format": "ringattn.document", "version": _VERSION, "sha256": _digest(tensors)}
            write_file(draft / MANIFEST, tensors, metadata)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def read(folder: Path) -> Saved:
    """The manifest."""
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a saved document: it has no {MANIFEST}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata["format"] == "ringattn.document" and metadata["version"] != _VERSION:
                raise InputError(
                    f"{path} has format version {metadata['version']}, which needs a newer ringattn."
                )
            tensors = {name: file.get_tensor(name) for name in ("tokens", "json")}
            if _digest(tensors) != metadata["sha256"]:
                raise InputError(f"{path} is damaged: its checksum does not match.")
            facts = json.loads(tensors["json"].numpy().tobytes()) | {
                "tokens": tensors["tokens"].numpy().copy()
            }
    except (SafetensorError, OSError, KeyError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    parts, salt, written_by = (facts.pop(key) for key in ("parts", "salt", "fingerprint"))
    return Saved(DocumentPrefix(**facts), parts, salt, written_by)


def check_match(folder: Path, written_by: dict[str, Any], executor: Executor) -> None:
    for key, ours in fingerprint(executor).items():
        if written_by[key] != ours:
            raise InputError(
                f"{folder} was saved with other {key}: {written_by[key]}, where this engine has {ours}.",
                "Use the same model and options, or prefill the document again.",
            )


def remove(folder: Path) -> None:
    """Only the document's own files, and the manifest first, which ends its existence in one step."""
    try:
        for path in [folder / MANIFEST, *folder.glob("kv-*.safetensors")]:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise RequestError(f"Cannot remove {folder}: {error.strerror}.") from None
    with suppress(OSError):
        folder.rmdir()


def _digest(tensors: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(
        b"".join(tensors[name].numpy().tobytes() for name in ("tokens", "json"))
    ).hexdigest()
