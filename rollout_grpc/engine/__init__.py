"""The step loop, its jobs and their outputs."""
