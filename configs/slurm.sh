#!/bin/bash
# One job on all the GPUs of a Slurm allocation: a scheduler here, and a worker for each GPU.
#
#     sbatch configs/slurm.sh run raw.zarr clean.zarr gaussian:sigma=2
#     sbatch --nodes=8 configs/slurm.sh batch job.yaml
#
# Submit it from the environment that has halo-pipeline, in a folder that all nodes share.
# INTERFACE names the network between the nodes. Whoever can reach the scheduler there can run code
# as you, so on a shared machine set TLS_CA_FILE, TLS_CERT and TLS_KEY as well.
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

# `dask cuda worker` would take a part of these for none, so it is all or nothing.
tls=() protocol=tcp
if [[ -n ${TLS_CA_FILE:-}${TLS_CERT:-}${TLS_KEY:-} ]]; then
  tls=(--tls-ca-file "${TLS_CA_FILE:?}" --tls-cert "${TLS_CERT:?}" --tls-key "${TLS_KEY:?}")
  protocol=tls
fi

trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -f "$scheduler_file"' EXIT

host=$(python -c "from distributed.utils import get_ip_interface as ip; print(ip('$interface'))")
dask scheduler --scheduler-file "$scheduler_file" --host "$host" --port 0 \
  --protocol "$protocol" --dashboard-address 127.0.0.1:0 "${tls[@]}" &
scheduler=$!
until [[ -s $scheduler_file ]]; do
  kill -0 "$scheduler"
  sleep 0.5
done

srun --cpu-bind=none dask cuda worker --scheduler-file "$scheduler_file" --interface "$interface" \
  --no-dashboard "${tls[@]}" &

pipeline "$@" --cluster "$scheduler_file" --workers "$workers" "${tls[@]}"
