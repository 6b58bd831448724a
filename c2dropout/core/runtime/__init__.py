"""Binds operators to blobs and runs them, as they are or as a CUDA graph."""
