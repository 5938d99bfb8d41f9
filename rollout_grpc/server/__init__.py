"""The front door: gRPC over a `Backend`. Its event loop converts messages, and computes nothing."""
