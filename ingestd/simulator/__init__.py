"""Synthetic detectors, and streams recorded and played back.

Nothing here imports the daemon's parsers or decoders, so that a mistake in one side shows up against the
other.
"""
