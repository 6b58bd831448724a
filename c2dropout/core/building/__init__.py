"""Builds the definitions of nets and plans."""
