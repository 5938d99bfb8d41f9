"""Operators from torch's public functions, for any device."""
