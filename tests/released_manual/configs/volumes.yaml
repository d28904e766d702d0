# yaml-language-server: $schema=job.schema.json
#
# A folder of microscope volumes: take out hot pixels and haze, and store the results in shards.
#
#     pipeline demo    # makes two volumes in demo/
#     pipeline batch configs/volumes.yaml --report report.json
#
# Run it again, and it skips what is done and goes on with what is not.
version: 1
input: ../demo/*.zarr
output: out/{name}-clean.zarr
spacing: [1um, 0.5um, 0.5um] # z, y, x. A level of an OME-Zarr image states its own.
chunks: [16, 64, 64]
shards: [32, 256, 256]
codec: zstd
steps:
  - median: {size: 3, along: yx}
  - gaussian: {sigma: 0.75um}
  - subtract_background: {sigma: 8um}
