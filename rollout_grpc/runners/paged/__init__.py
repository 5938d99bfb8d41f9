"""The `flat` runner: one flat batch, with attention over a paged KV cache."""
