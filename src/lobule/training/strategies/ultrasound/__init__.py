"""Training the ultrasound model."""
