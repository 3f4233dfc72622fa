"""The format of kept frames: NXmx master files, their data files, and what CrystFEL needs."""
