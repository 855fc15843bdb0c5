"""A checkpoint's tensors by name, from safetensors files or made up."""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ringattn.config.checkpoint import Checkpoint
from ringattn.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]
TensorReader = Callable[[str, tuple[slice, ...]], Tensor]


class Loader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def open_weights(self, shapes: Shapes, device: torch.device) -> TensorReader:
        """Check that the files hold exactly these tensors, before any is read."""
        self._loaded_stamps = self._stamps()
        files = self._open(device)
        for name, shape in shapes.items():
            if name not in files:
                raise InputError(f"The model {self._checkpoint.name} lacks the tensor {name}.")
            stored = files[name].get_slice(name)
            if tuple(stored.get_shape()) != shape:
                raise InputError(
                    f"Tensor {name} is {stored.get_shape()}, but config.json implies {list(shape)}."
                )
            if stored.get_dtype() not in ("BF16", "F16", "F32"):
                raise InputError(
                    f"Tensor {name} is {stored.get_dtype()}; quantized weights are not implemented."
                )
        for name in sorted(files.keys() - shapes.keys()):
            if name == "lm_head.weight":  # some tied checkpoints store the matrix twice
                embedding = "model.embed_tokens.weight"
                if not torch.equal(files[name].get_tensor(name), files[embedding].get_tensor(embedding)):
                    raise InputError(
                        f"config.json sets tie_word_embeddings, but {name} differs from {embedding}."
                    )
            elif not name.endswith("rotary_emb.inv_freq"):
                raise InputError(
                    f"The model {self._checkpoint.name} has a tensor {name} "
                    "that config.json does not explain."
                )
        return lambda name, index: files[name].get_slice(name)[index]

    def digests(self, names: list[str]) -> list[str]:
        """A hash of each of these tensors, as they were loaded."""
        files, found = self._open(torch.device("cpu")), []
        for name in names:
            data = files[name].get_tensor(name).view(torch.uint8).numpy()
            found.append(f"{name} {hashlib.sha256(data).hexdigest()}\n")
        if self._stamps() != self._loaded_stamps:
            raise InputError(
                f"The weights in {self._checkpoint.folder} have changed since they were loaded. Start again."
            )
        return found

    def _stamps(self) -> list[tuple[int, int]]:
        return [
            (status.st_size, status.st_mtime_ns) for status in map(Path.stat, self._checkpoint.weight_files())
        ]

    def _open(self, device: torch.device) -> dict[str, Any]:
        """The open file of each tensor."""
        files: dict[str, Any] = {}
        for path in self._checkpoint.weight_files():
            try:
                file = safe_open(path, "pt", device=str(device))
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is {_damage(path) or f'unreadable ({error})'}.") from None
            files |= dict.fromkeys(file.keys(), file)
        return files


def random_weights(shapes: Shapes, device: torch.device) -> TensorReader:
    """Weights that are the same on every rank and keep activations near unit size."""

    def make(name: str, index: tuple[slice, ...]) -> Tensor:
        tensor = torch.empty(shapes[name], device=device)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        bound = (3 / tensor.shape[-1]) ** 0.5
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(-bound, bound, generator=generator)[index]

    return make


def _damage(path: Path) -> str | None:
    """Names the first tensor that a truncated safetensors file lacks. The library only says "incomplete"."""
    try:
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_size, 2**27)))
        data_size = path.stat().st_size - 8 - header_size
        ends = sorted(
            (entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"
        )
    except (ValueError, OSError, KeyError):
        return None
    return next((f"truncated at the tensor {name}" for end, name in ends if end > data_size), None)
