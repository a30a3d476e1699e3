"""Predicting and scoring whole data sets."""
