version: 1
input: in.zip/a.npy
output: finished.zarr
device: cpu
cluster: none
with: {dark: in.zip/dark.npy}
tile: 16
chunks: 16
steps:
  - calc: {expression: abs(image - dark)}
  - astype: {dtype: uint8}
  - normalize: {low: 5}
