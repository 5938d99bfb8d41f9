"""An agent's conversations, kept as the exact tokens that were sampled."""
