"""The operators that join the replicas of a data-parallel net."""

from c2dropout.operators.collectives import mask_positions, transfers  # noqa: F401
