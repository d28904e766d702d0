"""Clusters, devices, Dask graphs, and running them."""
