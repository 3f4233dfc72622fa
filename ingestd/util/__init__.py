"""Plumbing that knows nothing of detectors: threads, logs, clocks and limits."""
