"""A checkpoint's tensors by name, from safetensors files or made up."""

import hashlib
import json
import logging
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ringattn.config.checkpoint import Checkpoint
from ringattn.errors import InputError

log = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]
TensorReader = Callable[[str, tuple[slice, ...]], Tensor]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MODULE = re.compile(r"model\.layers\.\d+\.|model\.\w+\.|lm_head\.")  # each layer counts as one
# What old versions, trainers and tools for an 8-bit KV cache leave in a layer.
_BUFFER = re.compile(
    r"rotary_emb\.|\.(self_attn\.bias|position_ids|masked_bias|_extra_state|k_scale|v_scale|kv_scale)$"
)


class _Stored(NamedTuple):
    file: Any
    key: str

    def read(self) -> Tensor:
        return self.file.get_tensor(self.key)

    def lazily(self) -> Any:
        return self.file.get_slice(self.key)


class Loader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def has_own_head(self) -> bool:
        """Whether the head was trained apart from the embedding. Then no config can tie the two."""
        tensors = self._open(torch.device("cpu"))
        if HEAD not in tensors or EMBEDDING not in tensors:
            return False
        return not torch.equal(tensors[HEAD].read(), tensors[EMBEDDING].read())

    def open_weights(self, shapes: Shapes, device: torch.device) -> TensorReader:
        """Checks that the files hold these tensors, and no other that matters, before any is read."""
        self._loaded_stamps = self._stamps()
        tensors = self._open(device)
        if HEAD not in shapes and HEAD in tensors:  # a tied matrix may be stored under either name, or both
            tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
        for name, shape in shapes.items():
            if name not in tensors:
                raise InputError(f"The model {self._checkpoint.name} lacks the tensor {name}.")
            stored = tensors[name].lazily()
            if tuple(stored.get_shape()) != shape:
                raise InputError(
                    f"Tensor {name} is {stored.get_shape()}, but config.json implies {list(shape)}."
                )
            if stored.get_dtype() not in ("BF16", "F16", "F32", "F64"):
                raise InputError(
                    f"Tensor {name} is {stored.get_dtype()}; quantized weights are not implemented."
                )
        self._check_unused({name: tensors[name] for name in sorted(tensors.keys() - shapes.keys())}, shapes)
        return lambda name, index: tensors[name].lazily()[index]

    def digests(self, names: list[str]) -> list[str]:
        """A hash of each of these tensors, as they were loaded."""
        tensors, found = self._open(torch.device("cpu")), []
        for name in names:
            data = (tensors.get(name) or tensors[HEAD]).read().view(torch.uint8).numpy().data
            found.append(f"{name} {hashlib.sha256(data).hexdigest()}\n")
        if self._stamps() != self._loaded_stamps:
            raise InputError(
                f"The weights in {self._checkpoint.folder} have changed since they were loaded.",
                "Start again.",
            )
        return found

    def _check_unused(self, unused: dict[str, _Stored], shapes: Shapes) -> None:
        """One within a module that runs, such as a bias, a scale or an adapter, was meant to take part."""
        running = tuple({module[0] for name in (*shapes, HEAD) if (module := _MODULE.match(name))})
        for name, stored in unused.items():
            if name.startswith(running) and not _BUFFER.search(name):
                adds_nothing = name.endswith(".bias") and not stored.read().any()
                if not adds_nothing:
                    raise InputError(
                        f"The model {self._checkpoint.name} has a tensor {stored.key} that config.json "
                        "does not explain. Leaving it out would change the results."
                    )
        if keys := [stored.key for stored in unused.values()]:
            more = f" and {len(keys) - 4} more" if len(keys) > 4 else ""
            log.warning("These tensors are left unused: %s%s", ", ".join(keys[:4]), more)

    def _stamps(self) -> list[tuple[int, int]]:
        return [
            (status.st_size, status.st_mtime_ns) for status in map(Path.stat, self._checkpoint.weight_files())
        ]

    def _open(self, device: torch.device) -> dict[str, _Stored]:
        tensors: dict[str, _Stored] = {}
        for path in self._checkpoint.weight_files():
            try:
                file = safe_open(path, "pt", device=str(device))
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is {_damage(path) or f'unreadable ({error})'}.") from None
            tensors |= {key: _Stored(file, key) for key in file.keys()}  # noqa: SIM118
        for key in sorted(tensors):
            if _usual_name(key) not in tensors:
                tensors[_usual_name(key)] = tensors.pop(key)
        return tensors


def _usual_name(key: str) -> str:
    """A model that was saved without its head lacks `model.`, and one saved in a wrapper has it twice."""
    bare = key.removeprefix("model.").removeprefix("model.")
    return bare if bare.startswith("lm_head.") else f"model.{bare}"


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
