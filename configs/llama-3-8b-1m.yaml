# Gradient's Llama 3 8B at 1M tokens on a ring of 8 GPUs, each with 16 GiB of the KV.
# It was trained to this length with a larger rope_theta, so no override is needed.
model: gradientai/Llama-3-8B-Instruct-Gradient-1048k
dtype: bfloat16
max_model_len: 1048576
