"""The operators that join the replicas of a data-parallel net."""

from c2dropout.operators.collectives import mask_positions, replica_state, transfers  # noqa: F401
