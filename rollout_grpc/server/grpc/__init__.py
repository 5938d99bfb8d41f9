"""The gRPC API server."""
