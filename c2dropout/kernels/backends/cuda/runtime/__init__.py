"""Compiles, caches, loads and launches kernels, and looks after streams."""
