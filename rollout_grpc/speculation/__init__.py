"""Guesses at a sample's next tokens, and how many of them pay. It holds no tensors."""
