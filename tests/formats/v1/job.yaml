version: 1
input: in.zarr
output: finished.zarr
spacing: 0.5um
device: cpu
cluster: none
steps:
  - median: {size: 1.5um}
  - correlate: {weights: [[1, 2], [0, -1]], mode: wrap}
