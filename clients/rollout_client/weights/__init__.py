"""Sending weights to a server, and checking them there. Torch is imported only when they run."""
