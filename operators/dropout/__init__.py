"""Dropout, its engines, and its fused form."""
