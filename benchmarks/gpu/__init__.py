"""Sampling and weight updates on one GPU, with random weights."""
