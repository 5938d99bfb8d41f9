"""Loading a model, transformers' conventions, LoRA and routed experts."""
