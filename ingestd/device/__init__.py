"""Batches through an OpenCL device."""
