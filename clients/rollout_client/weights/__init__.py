"""Sending weights to a server, and checking them there. Only a source of torch's needs torch."""
