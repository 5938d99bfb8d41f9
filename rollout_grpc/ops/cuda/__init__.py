"""Operators for CUDA: Triton kernels, fused projections and graphs of decode steps."""
