"""Masks, darks, flat fields, geometries and JUNGFRAU gains, read from their files."""
