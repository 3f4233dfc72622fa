"""`control`: preparing series, waiting for their files, and reloading."""
