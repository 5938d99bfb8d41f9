"""The one thread that owns the model, and the async interface to it."""
