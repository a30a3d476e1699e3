"""Many cases in one output directory: discovery, workers, case identity, corrections and tables."""
