"""Zarr arrays and OME-Zarr, with its plates and series."""
