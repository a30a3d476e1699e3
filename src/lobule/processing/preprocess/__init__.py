"""Preprocessing shared by training and inference, one module for each kind in a model card."""
