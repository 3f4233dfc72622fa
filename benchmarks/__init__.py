"""Measurements of speed. Run them from the checkout, as `python -m benchmarks`."""
