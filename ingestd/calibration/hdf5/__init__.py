"""Finding images in HDF5 and NeXus files, for calibration files and stored frames alike."""
