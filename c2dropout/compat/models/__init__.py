"""Builders of well-known nets."""
