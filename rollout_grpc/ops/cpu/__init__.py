"""CPU kernels in C, compiled on first use. Without a compiler, only speed is lost."""
