"""A statistical battery for the masks. docs/statistics.md describes it."""
