version: 1
input: in.zip/a.npy
output: finished.ome.tif
device: cpu
cluster: none
spacing: 2um
nodata: 0
steps:
  - iterate: {steps: [{gaussian: {sigma: 2um}}], n: 9, checkpoint: 5}
