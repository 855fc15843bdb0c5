"""A model's shape, read from its config.json. What is not implemented is refused here, by name."""

from dataclasses import dataclass, replace
from typing import Any

from ringattn.config.rope import RopeConfig, resolve_rope
from ringattn.errors import InputError

_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072}
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_position_embeddings": 32768}
# For each model_type: its class's name, and what an absent key means.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": ("MistralForCausalLM", _MISTRAL),
    "ministral": ("MinistralForCausalLM", _MISTRAL),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
    "phi3": ("Phi3ForCausalLM", {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
}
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
    family = config["model_type"]
    config = {"rms_norm_eps": 1e-6} | _FAMILIES[family][1] | config

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or value < 1:
            raise InputError(f"config.json needs {key} as a positive whole number, not {value!r}.")
        return value

    heads = size("num_attention_heads")
    kv_heads = size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads}).")
    head_dim = size("head_dim", size("hidden_size") // heads)
    size("max_position_embeddings")

    biased = {"qkv"} if family == "qwen2" else set()
    if family in ("llama", "qwen3") and config.get("attention_bias"):
        biased |= {"qkv", "output"}
    if family == "llama" and config.get("mlp_bias"):
        biased |= {"gate_up", "down"}
    return Architecture(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=config["rms_norm_eps"],
        windows=tuple(
            size("sliding_window") if sliding else None
            for sliding in _sliding_layers(config, size("num_hidden_layers"))
        ),
        biased=frozenset(biased),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        stored_dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        rope=resolve_rope(config, head_dim, rope_override),
    )


def _refuse_unimplemented(config: dict[str, Any]) -> None:
    family = config.get("model_type")
    if family not in _FAMILIES:
        raise InputError(f"model_type {family!r} is not implemented. ringattn runs {', '.join(_FAMILIES)}.")
    classes = {name for name, _ in _FAMILIES.values()}
    for name in config.get("architectures") or ():
        if name not in classes:
            raise InputError(f"Architecture {name} is not implemented, only {_FAMILIES[family][0]}.")
    for key in _UNIMPLEMENTED:
        if config.get(key):
            raise InputError(f"config.json sets {key} to {config[key]!r}, which is not implemented.")
    for key, implemented in (("hidden_act", ("silu", "swish")), ("is_causal", (True,))):
        if config.get(key, implemented[0]) not in implemented:
            raise InputError(f"{key} {config[key]!r} is not implemented, only {implemented[0]!r}.")
    for kind in config.get("layer_types") or ():
        if kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"layer_types entry {kind!r} is not implemented.")


def _sliding_layers(config: dict[str, Any], layers: int) -> list[bool]:
    family, kinds = config["model_type"], config.get("layer_types")
    qwen = family in ("qwen2", "qwen3")
    if (
        family == "llama"
        or config.get("sliding_window") is None
        or (qwen and not config.get("use_sliding_window"))
    ):
        return [False] * layers
    if kinds and family != "phi3":
        if len(kinds) != layers:
            raise InputError(f"layer_types has {len(kinds)} entries for {layers} layers.")
        return [kind == "sliding_attention" for kind in kinds]
    first = config.get("max_window_layers", 28) if qwen else 0
    return [layer >= first for layer in range(layers)]
