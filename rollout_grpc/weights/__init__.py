"""The served tensors: their names and memory, and the staging of their successors."""
