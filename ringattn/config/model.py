"""What is known of a model before its weights load: its files, its shape and its limit."""

from ringattn.config.architecture import Architecture, read_architecture
from ringattn.config.checkpoint import Checkpoint
from ringattn.config.engine import EngineOptions
from ringattn.errors import ContextLengthError, InputError

_MOST_POSITIONS = 2**24  # fp32 cannot tell later positions from their neighbours


class ModelConfig:
    def __init__(self, options: EngineOptions, arch: Architecture | None = None) -> None:
        """Workers get `arch` from rank 0, which spares them the import of transformers."""
        self.options = options
        self.checkpoint = Checkpoint(options.model, options.revision)
        self.arch = arch or read_architecture(self.checkpoint.config, options.rope_parameters)
        if options.kv_cache_dtype == "int8" and self.arch.head_dim % 4:
            raise InputError(f"int8 KV needs a head size that 4 divides, not {self.arch.head_dim}.")
        longest = _MOST_POSITIONS if options.allow_extrapolation else self.arch.rope.valid_length
        self.max_model_len = min(options.max_model_len or longest, _MOST_POSITIONS)
        if self.max_model_len > longest:
            raise self.arch.rope.refusal("max_model_len is", self.max_model_len, longest)

    def check_length(self, length: int, subject: str = "The prompt has") -> None:
        if length > self.max_model_len:
            raise self.refusal(subject, length)

    def refusal(self, subject: str, length: int) -> ContextLengthError:
        if length > self.arch.rope.valid_length and not self.options.allow_extrapolation:
            return self.arch.rope.refusal(subject, length, self.max_model_len)
        return ContextLengthError.of(subject, length, self.max_model_len, "max_model_len sets that limit.")
