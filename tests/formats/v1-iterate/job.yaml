# For `pipeline batch`. Written by Image.write_job, with the checksum e6306595.
version: 1
input: in.zarr
output: finished.ome.tif
spacing: 2um
nodata: 0
device: cpu
cluster: none
steps:
  - iterate: {steps: [{gaussian: {sigma: 2um}}], n: 9, checkpoint: 5}
