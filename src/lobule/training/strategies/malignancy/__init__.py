"""Training the lesion classifier of `ultrasound-malignancy`."""
