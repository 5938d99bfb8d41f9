"""More than one engine process: replicas on Ray, and one model sharded over several ranks."""
