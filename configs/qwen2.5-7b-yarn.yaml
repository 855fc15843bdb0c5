# Qwen2.5, trained to 32K tokens, extended to 128K with the YaRN values that its makers recommend.
model: Qwen/Qwen2.5-7B-Instruct
dtype: bfloat16
max_model_len: 131072
rope_parameters:
  rope_type: yarn
  factor: 4.0
  original_max_position_embeddings: 32768
