"""What GDAL reads for us: georeferences, sidecars, JPEG 2000 and VRT."""
