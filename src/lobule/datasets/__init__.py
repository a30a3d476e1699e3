"""Labelled data: manifests, splits and simulation."""
