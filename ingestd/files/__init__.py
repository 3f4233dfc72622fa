"""Reading frames from files, and writing and reading results as NeXus."""
