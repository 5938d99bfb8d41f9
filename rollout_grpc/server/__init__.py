"""The API servers over a `Backend`. Their event loop converts messages, and computes nothing."""
