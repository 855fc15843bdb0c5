"""What is known of a model before its weights load: its files, its shape and its limit."""

from ringattn.config.architecture import read_architecture
from ringattn.config.checkpoint import Checkpoint
from ringattn.config.engine import EngineOptions
from ringattn.errors import InputError

_MOST_POSITIONS = 2**24  # fp32 cannot tell later positions from their neighbours


class ModelConfig:
    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self.checkpoint = Checkpoint(options.model, options.revision)
        self.arch = read_architecture(self.checkpoint.config, options.rope_parameters)
        if options.kv_cache_dtype == "int8" and self.arch.head_dim % 4:
            raise InputError(f"int8 KV needs a head size that 4 divides, not {self.arch.head_dim}.")
        longest = _MOST_POSITIONS if options.allow_extrapolation else self.arch.rope.valid_length
        self.max_model_len = min(options.max_model_len or longest, _MOST_POSITIONS)
        if self.max_model_len > longest:
            raise self.arch.rope.refusal("max_model_len is", self.max_model_len)

    def check_length(self, length: int, subject: str = "The prompt has") -> None:
        if length <= self.max_model_len:
            return
        if length > self.arch.rope.valid_length and not self.options.allow_extrapolation:
            raise self.arch.rope.refusal(subject, length)
        raise InputError(f"{subject} {length:,} tokens, but max_model_len is {self.max_model_len:,}.")
