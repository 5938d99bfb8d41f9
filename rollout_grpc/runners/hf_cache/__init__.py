"""The `native` runner: any model, on transformers' own cache."""
