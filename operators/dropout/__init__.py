"""Dropout, its engines, and its fused form."""

from c2dropout.operators.dropout import plain  # noqa: F401  # Its operators must exist before their other engines.
