"""Detector frames from ZeroMQ, through a GPU, to live results."""
