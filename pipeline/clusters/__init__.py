"""Starting, joining and checking Dask clusters and their GPUs."""
