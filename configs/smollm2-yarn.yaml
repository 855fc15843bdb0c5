# For a laptop: SmolLM2, trained to 8K tokens, extended to 16K.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_model_len: 16384
rope_parameters:
  rope_type: yarn
  factor: 2.0
