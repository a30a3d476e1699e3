"""Reading masks."""
