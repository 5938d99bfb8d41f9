"""A device's operators: attention over the KV cache, matrix products and LoRA."""
