# yaml-language-server: $schema=job.schema.json
# Let the test card's colours diffuse, until no pixel changes by more than half a count in a sweep.
version: 1
input: test-card.zarr
output: out/{name}-diffused.zarr
steps:
  - iterate:
      steps:
        - correlate:
            weights: [[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]]
      tol: 0.5
      n: 5000          # at most
      checkpoint: 100  # so that running it again goes on from the last hundredth sweep
