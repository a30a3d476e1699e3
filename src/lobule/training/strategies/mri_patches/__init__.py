"""Training the MRI models, on slices or volumes."""
