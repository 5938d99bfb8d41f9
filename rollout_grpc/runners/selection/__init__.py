"""Selects a runner at start-up, with probes and parity checks."""
