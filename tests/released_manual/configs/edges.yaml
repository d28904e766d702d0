# yaml-language-server: $schema=job.schema.json
#
# A kernel from a spreadsheet, on the red and green channels, with signed results.
#
#     pipeline batch configs/edges.yaml
version: 1
input: # paths and globs, as many as you like
  - test-card.zarr
output: out/{name}-edges.zarr
axes: yxc
dtype: float32
cluster: none # for small pictures, starting a cluster takes longer than the work
steps:
  - correlate: {weights: scharr.csv, channels: [0, 1], mode: nearest}
