"""Runners turn a planned step into logits."""
