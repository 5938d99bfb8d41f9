"""Engines as Ray actors, behind one `Backend`."""
