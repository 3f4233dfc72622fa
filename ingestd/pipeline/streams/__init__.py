"""Joins the values of `input.streams` to frames. See docs/how-to/streams.md."""
