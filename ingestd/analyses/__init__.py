"""What is computed from each frame: one module and one kernel file an analysis."""
