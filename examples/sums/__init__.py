"""The task that the examples train on, and how the demo shows progress and results."""
