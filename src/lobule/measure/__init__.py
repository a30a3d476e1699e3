"""Measurements of outlined tissue."""
