#!/bin/bash
# One job on all the GPUs of a Slurm allocation: a scheduler here, and a worker for each GPU.
#
#     sbatch configs/slurm.sh run raw.zarr clean.zarr gaussian:sigma=2
#     sbatch --nodes=8 configs/slurm.sh batch job.yaml
#
# Submit it from the environment that has halo-pipeline, in a folder that all nodes share.
# INTERFACE names the network between the nodes. The cluster admits only this job, by throw-away TLS
# keys that only you can read. To use keys of your own, set TLS_CA_FILE, TLS_CERT and TLS_KEY.
#
#SBATCH --job-name=halo-pipeline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=02:00:00
set -euo pipefail

interface=${INTERFACE:-ib0}
scheduler_file=$PWD/scheduler-$SLURM_JOB_ID.json
workers=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))

keys=$(mktemp -d "$PWD/.keys-$SLURM_JOB_ID-XXXXXX") # No other account can enter it.
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scheduler_file" "$keys"' EXIT

if [[ -z ${TLS_CA_FILE:-}${TLS_CERT:-}${TLS_KEY:-} ]]; then
  TLS_CA_FILE=$keys/cert.pem TLS_CERT=$keys/cert.pem TLS_KEY=$keys/key.pem
  (
    umask 077
    python - "$TLS_CERT" "$TLS_KEY" <<'PYTHON'
import sys
from pathlib import Path
from distributed import Security

made = Security.temporary()
Path(sys.argv[1]).write_text(made.tls_client_cert)
Path(sys.argv[2]).write_text(made.tls_client_key)
PYTHON
  )
fi
# All three are required, because `dask cuda worker` silently runs without TLS if one is missing.
tls=(--tls-ca-file "${TLS_CA_FILE:?}" --tls-cert "${TLS_CERT:?}" --tls-key "${TLS_KEY:?}")
# HTTP pages are served on loopback, and only to your account.
private=(--dashboard-address 127.0.0.1:0 --preload pipeline.clusters.privacy)

host=$(python -c "from distributed.utils import get_ip_interface as ip; print(ip('$interface'))")
dask scheduler --scheduler-file "$scheduler_file" --host "$host" --port 0 \
  --protocol tls "${private[@]}" "${tls[@]}" &
scheduler=$!
until [[ -s $scheduler_file ]]; do
  kill -0 "$scheduler"
  sleep 0.5
done

srun --cpu-bind=none dask cuda worker --scheduler-file "$scheduler_file" --interface "$interface" \
  --no-dashboard "${private[@]}" "${tls[@]}" &

pipeline "$@" --cluster "$scheduler_file" --workers "$workers" "${tls[@]}"
