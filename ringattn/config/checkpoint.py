"""A checkpoint's files, in a folder or on the hub: its configs, and where its weights lie."""

import json
import logging
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from ringattn.errors import InputError

log = logging.getLogger(__name__)

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# All that is read besides the weights.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "*.index.json",
    "*.jinja",
    "chat_template.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model*",
    "tekken.json",
    "vocab.json",
    "merges.txt",
]


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.folder = Path(name).expanduser()
        self._config_name = "config.json"
        # A config alone is enough for all that needs no weights.
        if self.folder.suffix.lower() == ".json" and self.folder.is_file():
            self.folder, self._config_name = self.folder.parent, self.folder.name
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            if self.folder.exists() or name.startswith(("/", ".", "~")):
                raise InputError(f"The model {name} is not a folder. Give the folder that holds config.json.")
            self._download(_SMALL_FILES, shown=False)
        self.config = self._read_json(self._config_name)
        if not self.config:
            raise InputError(f"The model {name} has no config.json.")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        try:
            return self._read_json("generation_config.json")
        except InputError as error:
            log.warning("%s It is left out, as in transformers.", error)
            return {}

    @property
    def eos_tokens(self) -> set[int]:
        listed = [config.get("eos_token_id") for config in (self.config, self.generation_config)]
        tokens = [token for ids in listed for token in (ids if isinstance(ids, list) else [ids])]
        if not all(isinstance(token, int | None) for token in tokens):
            raise InputError(f"The eos_token_id of {self.name} must be token ids, not {listed}.")
        return {token for token in tokens if token is not None}

    def weight_files(self) -> list[Path]:
        if self._config_name != "config.json":
            raise InputError(
                f"{self.name} is only a config. Give the model's folder, or --load-format dummy."
            )
        if self._on_hub and not all((self.folder / name).is_file() for name in self._weight_names()):
            self._download([_WEIGHTS, *self._weight_names()], shown=True)
        names = self._weight_names()
        for name in names:
            if not (self.folder / name).is_file():
                raise InputError(
                    f"The model {self.name} has no {name}. Only safetensors load, never pickles."
                )
        return [self.folder / name for name in names]

    def _weight_names(self) -> list[str]:
        """In the order of transformers: what config.json names, else the single file, else the shards."""
        name = self.config.get("transformers_weights")
        name = str(name or (_WEIGHTS if (self.folder / _WEIGHTS).is_file() else _INDEX))
        if name.endswith(".safetensors"):
            return [name]
        return sorted(set(self._read_json(name).get("weight_map", {}).values())) or [_WEIGHTS]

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
        from huggingface_hub import constants, snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        # Its HTTP client overflows on a timeout of years, with which some hosts mean "never".
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
        try:
            with nullcontext() if shown else disable_progress_bars():
                folder = snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)
        except Exception as error:  # the hub client raises its own, the HTTP library's and the OS's errors
            reason = " ".join(str(error).split("\n\n")[0].split())
            folder = getattr(error, "snapshot_path", "")  # offline, of a cached model that lacks some files
            if not folder:
                raise InputError(
                    f"The model {self.name} is not a folder, and the hub did not give it: {reason} "
                    "Check the name; a gated model needs `hf auth login`."
                ) from None
            log.warning("Going on with the cached files. %s", reason)
        self.folder = Path(folder)
        self.revision = self.folder.name  # the commit, so that all files on all ranks come from one
