"""Bytes from ZeroMQ peers into the ring."""
