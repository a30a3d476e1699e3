"""Plain data that every other layer shares. NumPy only."""
