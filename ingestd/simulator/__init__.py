"""Synthetic detectors, and recorded streams."""
