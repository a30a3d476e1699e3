"""Model directories: the only link between training and inference."""
