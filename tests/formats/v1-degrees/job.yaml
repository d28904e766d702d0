version: 1
input: plain.tif
output: finished.tif
device: cpu
cluster: none
tile: 16
chunks: 16
steps:
  - uniform: {size: 3}
