"""Which series a frame belongs to, and what became of it."""
