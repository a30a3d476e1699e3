"""Assembling MRI studies from their series, whatever files they came in."""
