"""Joins the values of `input.streams` to frames. See docs/streams.md."""
