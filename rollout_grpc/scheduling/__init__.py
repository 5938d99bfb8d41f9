"""Who runs next, and in which cache slots. No tensors."""
