"""Importing the trained models of nnU-Net v2."""
