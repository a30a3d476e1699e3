"""Seeded synthetic images with exact labels."""
