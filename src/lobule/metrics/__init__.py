"""Agreement between predicted and reference masks."""
