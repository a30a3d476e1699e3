"""Change between the MRI visits of a patient."""
