"""Operators that make, copy, convert and rearrange tensors."""
