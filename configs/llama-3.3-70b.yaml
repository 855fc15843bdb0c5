# Llama 3.3 70B at 128K tokens on 8 GPUs of 80 GB: a ring of two tensor groups of four.
# The model is gated: accept its licence on the hub, then run `hf auth login`.
model: meta-llama/Llama-3.3-70B-Instruct
dtype: bfloat16
tensor_parallel: 4
max_model_len: 131072
