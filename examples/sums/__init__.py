"""The parts of the demo: its task, and how it shows progress and results."""
