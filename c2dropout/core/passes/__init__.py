"""Reads and rewrites the definitions of nets, without running them."""
