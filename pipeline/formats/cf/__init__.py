"""Variables with coordinates, by the CF conventions: DataArrays, xarray stores and NetCDF."""
