"""HDF5, and the layouts that Imaris and BigDataViewer give it."""
