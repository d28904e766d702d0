version: 1
input: in.zip
output: finished.ome.zarr
device: cpu
cluster: none
tile: 16
steps:
  - median: {size: 3}
  - linear: {scale: 3}
