"""Arithmetic, products and reductions."""
