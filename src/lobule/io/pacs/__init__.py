"""Fetching studies from a PACS, and sending results to one. The clients are the optional `pacs` extra."""
