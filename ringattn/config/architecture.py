"""A model's shape, read from its config.json. What is not implemented is refused here, by name."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from ringattn.config.rope import ORIGINAL, RopeConfig, resolve_rope
from ringattn.errors import InputError

_FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "phi3")
_OTHER_TASKS = ("Classification", "QuestionAnswering")  # ends of the names of classes that write no text
_UNIMPLEMENTED = (
    "quantization_config",
    "quantization",
    "rope_interleaved",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "clip_qkv",
    "num_local_experts",
    "num_experts",
    "no_rope_layers",
    "attention_chunk_size",
    "use_bidirectional_attention",
)


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    windows: tuple[int | None, ...]  # for each layer, how many keys a query sees, itself included
    biased: frozenset[str]  # the projections that have a bias
    tied_embeddings: bool
    stored_dtype: str
    rope: RopeConfig

    @property
    def layers(self) -> int:
        return len(self.windows)

    def sliced(self, ways: int) -> "Architecture":
        """The shape of the largest share, when tensor parallelism splits the model."""
        split = ("heads", "kv_heads", "intermediate_size", "vocab_size")
        return replace(self, **{name: -(-getattr(self, name) // ways) for name in split})


def read_architecture(config: dict[str, Any], rope_override: dict[str, Any] | None = None) -> Architecture:
    _refuse_unimplemented(config)
    family, auto = config["model_type"], _auto_config(config)

    def size(key: str, default: int | None = None) -> int:
        value = default if getattr(auto, key, None) is None else getattr(auto, key)
        if type(value) is not int or value < 1:
            raise InputError(f"config.json needs {key} as a positive whole number, not {value!r}.")
        return value

    heads = size("num_attention_heads")
    kv_heads = size("num_key_value_heads")
    if heads % kv_heads:
        raise InputError(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads}).")
    head_dim = size("head_dim", size("hidden_size") // heads)
    size("max_position_embeddings")
    size("num_hidden_layers")

    biased = {"qkv"} if family == "qwen2" else set()
    if family in ("llama", "qwen3") and auto.attention_bias:
        biased |= {"qkv", "output"}
    if family == "llama" and auto.mlp_bias:
        biased |= {"gate_up", "down"}
    return Architecture(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=auto.rms_norm_eps,
        windows=tuple(size("sliding_window") if sliding else None for sliding in _sliding_layers(auto)),
        biased=frozenset(biased),
        tied_embeddings=auto.tie_word_embeddings,
        stored_dtype=str(auto.dtype or "float32").removeprefix("torch."),
        rope=resolve_rope(_rope_settings(config, auto), head_dim, rope_override),
    )


def _refuse_unimplemented(config: dict[str, Any]) -> None:
    family = config.get("model_type")
    if family not in _FAMILIES:
        raise InputError(f"model_type {family!r} is not implemented. ringattn runs {', '.join(_FAMILIES)}.")
    for name in config.get("architectures") or ():
        if str(name).endswith(_OTHER_TASKS):
            raise InputError(f"Architecture {name} is not implemented, only causal language models.")
    for key in _UNIMPLEMENTED:
        if config.get(key):
            raise InputError(f"config.json sets {key} to {config[key]!r}, which is not implemented.")
    for key, implemented in (("hidden_act", ("silu", "swish")), ("is_causal", (True, None))):
        if config.get(key, implemented[0]) not in implemented:
            raise InputError(f"{key} {config[key]!r} is not implemented, only {implemented[0]!r}.")
    for kind in config.get("layer_types") or ():
        if kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"layer_types entry {kind!r} is not implemented.")


def _auto_config(config: dict[str, Any]) -> Any:
    """What transformers makes of it, defaults included. RoPE is ours to read, with its conflicts."""
    from transformers import AutoConfig

    rest = {key: value for key, value in config.items() if key not in ("rope_scaling", "rope_parameters")}
    try:
        return AutoConfig.for_model(**deepcopy(rest))
    except Exception as error:  # its validators raise nearly anything
        raise InputError(f"config.json is not valid: {' '.join(str(error).split())}") from None


def _rope_settings(config: dict[str, Any], auto: Any) -> dict[str, Any]:
    """`config` with the lengths that RoPE needs."""
    lengths = {"max_position_embeddings": auto.max_position_embeddings}
    # Phi-3's class has an original length of its own, which wins over the one among its RoPE values.
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if auto.model_type == "phi3" and isinstance(scaling, dict) and "long_factor" in scaling:
        lengths[ORIGINAL] = auto.original_max_position_embeddings
    return config | lengths


def _sliding_layers(auto: Any) -> list[bool]:
    if auto.model_type == "llama" or auto.sliding_window is None:
        return [False] * auto.num_hidden_layers
    if auto.model_type == "phi3" or not getattr(auto, "layer_types", None):
        return [True] * auto.num_hidden_layers
    return [kind == "sliding_attention" for kind in auto.layer_types]
