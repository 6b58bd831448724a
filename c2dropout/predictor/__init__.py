"""Exports a trained net with its parameters: as two nets, or as one database."""
