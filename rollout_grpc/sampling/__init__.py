"""From logits to results: sampling, truncation, scoring and logits processors."""
