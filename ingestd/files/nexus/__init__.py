"""A daemon's results as NeXus files, one a series."""
