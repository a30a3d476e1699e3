"""Training strategies: sampling, augmentation and loss."""
