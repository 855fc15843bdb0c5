"""Shapes and RoPE settings of published models, for tests that need no weights."""


def config(family, hidden, mlp, layers, heads, kv_heads, vocabulary, longest, **rest):
    return {
        "model_type": family,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": longest,
        "torch_dtype": "bfloat16",
    } | rest


def llama3(factor):
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_theta": 5e5, "rope_scaling": scaling | {"original_max_position_embeddings": 8192}}


QWEN_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA_8B = config("llama", 4096, 14336, 32, 32, 8, 128256, 131072, **llama3(8.0))
LLAMA_70B = config("llama", 8192, 28672, 80, 64, 8, 128256, 131072, **llama3(8.0))
LLAMA_1M = config("llama", 4096, 14336, 32, 32, 8, 128256, 1048576, rope_theta=3580165449.0)
LLAMA_1B = config("llama", 2048, 8192, 16, 32, 8, 128256, 131072, **llama3(32.0))
QWEN_2 = config("qwen2", 3584, 18944, 28, 28, 4, 152064, 32768, rope_theta=1e6, sliding_window=131072)
QWEN_3 = config("qwen3", 4096, 12288, 36, 32, 8, 151936, 40960, rope_theta=1e6)
QWEN_1M = QWEN_2 | {
    "max_position_embeddings": 1010000,
    "dual_chunk_attention_config": {"chunk_size": 262144, "original_max_position_embeddings": 262144},
}
SMOL_135M = config("llama", 576, 1536, 30, 9, 3, 49152, 8192, rope_theta=100000)
YARN_LLAMA = config("llama", 4096, 11008, 32, 32, 32, 32000, 65536) | {
    "rope_scaling": {
        "type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 4096,
        "finetuned": True,
    }
}
DEEPSEEK = config(
    "llama", 4096, 11008, 32, 32, 32, 32256, 16384, rope_scaling={"type": "linear", "factor": 4.0}
)
