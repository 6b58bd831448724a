"""The operators that join the replicas of a data-parallel net."""
