# Llama 3.1 at 128K tokens. Its own config.json holds the llama3 scaling, so no override is needed.
# The model is gated: accept its licence on the hub, then run `hf auth login`.
model: meta-llama/Llama-3.1-8B-Instruct
dtype: bfloat16
max_model_len: 131072
