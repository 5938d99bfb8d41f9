"""A weight update, from its manifest to its commit."""
