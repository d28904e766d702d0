# yaml-language-server: $schema=job.schema.json
#
# The classic GPU image filter: a 5x5 blur of an RGB picture, zero outside it, then inverted.
# Each value becomes 255 - sum / 35, where 35 is the sum of the weights.
#
#     pipeline batch configs/classic.yaml
#
# Paths start at this file. To filter your own pictures, change input; a glob works.
version: 1
input: test-card.zarr
output: out/{name}-classic.zarr
axes: yxc
overwrite: true
steps:
  - correlate:
      weights:
        - [1, 1, 1, 1, 1]
        - [1, 2, 2, 2, 1]
        - [1, 2, 3, 2, 1]
        - [1, 2, 2, 2, 1]
        - [1, 1, 1, 1, 1]
      mode: constant
      cval: 0
  - linear: {scale: -0.028571428571428571, offset: 255}
