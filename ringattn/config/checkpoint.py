"""A checkpoint's files, in a folder or on the hub: its configs, and its tensors by name."""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ringattn.errors import InputError

_INDEX = "model.safetensors.index.json"
Shapes = Mapping[str, tuple[int, ...]]
TensorReader = Callable[[str, tuple[slice, ...]], Tensor]


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.folder = Path(name).expanduser()
        self._config_name = "config.json"
        if self.folder.suffix == ".json" and self.folder.is_file():  # enough for all that needs no weights
            self.folder, self._config_name = self.folder.parent, self.folder.name
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            if self.folder.exists() or name.startswith(("/", ".", "~")):
                raise InputError(f"The model {name} is not a folder. Give the folder that holds config.json.")
            self._download(["*.json", "*.jinja", "tokenizer.model", "merges.txt"], shown=False)
        self.config = self._read_json(self._config_name)
        if not self.config:
            raise InputError(f"The model {name} has no config.json.")

    @property
    def eos_tokens(self) -> set[int]:
        listed = [
            config.get("eos_token_id") for config in (self.config, self._read_json("generation_config.json"))
        ]
        return {
            token for ids in listed if ids is not None for token in (ids if isinstance(ids, list) else [ids])
        }

    def weight_files(self) -> list[Path]:
        if self._config_name != "config.json":
            raise InputError(
                f"{self.name} is only a config. Give the model's folder, or --load-format dummy."
            )
        names = sorted(set(self._read_json(_INDEX).get("weight_map", {}).values())) or ["model.safetensors"]
        if self._on_hub and not all((self.folder / name).is_file() for name in names):
            self._download(names, shown=True)
        for name in names:
            if not (self.folder / name).is_file():
                raise InputError(
                    f"The model {self.name} has no {name}. Only safetensors load, never pickles."
                )
        return [self.folder / name for name in names]

    def open_weights(self, shapes: Shapes, device: torch.device) -> TensorReader:
        """Check that the files hold exactly these tensors, before any is read."""
        self._loaded_stamps = self._stamps()
        files = self._open(device)
        for name, shape in shapes.items():
            if name not in files:
                raise InputError(f"The model {self.name} lacks the tensor {name}.")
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
                    f"The model {self.name} has a tensor {name} that config.json does not explain."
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
                f"The weights in {self.folder} have changed since they were loaded. Start again."
            )
        return found

    def _stamps(self) -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, self.weight_files())]

    def _open(self, device: torch.device) -> dict[str, Any]:
        """The open file of each tensor."""
        files: dict[str, Any] = {}
        for path in self.weight_files():
            try:
                file = safe_open(path, "pt", device=str(device))
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is {_damage(path) or f'unreadable ({error})'}.") from None
            files |= dict.fromkeys(file.keys(), file)
        return files

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, OSError) as error:
            raise InputError(f"Cannot read {path} as JSON: {error}.") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} must hold a JSON object.")
        return content

    def _download(self, patterns: list[str], shown: bool) -> None:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        try:
            with nullcontext() if shown else disable_progress_bars():
                folder = snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)
        except Exception as error:  # the hub client raises its own, the HTTP library's and the OS's errors
            reason = " ".join(str(error).split("\n\n")[0].split())
            raise InputError(
                f"The model {self.name} is not a folder, and the hub did not give it: {reason} "
                "Check the name; a gated model needs `hf auth login`."
            ) from None
        self.folder = Path(folder)
        self.revision = self.folder.name  # the commit, so that all files on all ranks come from one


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
