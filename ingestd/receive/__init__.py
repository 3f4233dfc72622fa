"""Receives messages from ZeroMQ peers into the ring."""
