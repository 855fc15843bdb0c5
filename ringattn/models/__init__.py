"""The decoder, its weights and RoPE."""
