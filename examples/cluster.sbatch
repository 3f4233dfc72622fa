#!/bin/bash
# One daemon on all GPUs of a Slurm job. With ingestd's environment active, and in CONFIG
#   cluster: {workers: 4, address: auto}
# submit it as: sbatch examples/cluster.sbatch CONFIG

#SBATCH --nodes=4
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
# Before the time limit, the daemon alone is told to stop, so that it can drain its workers.
#SBATCH --signal=B:TERM@60
set -eu

# The job's own token: without one, whoever reaches Ray's ports can run code as you.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# Unless this file exists, Ray's head asks the clouds' metadata services where it runs.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' >~/ray_bootstrap_config.yaml

export RAY_ADDRESS="$SLURMD_NODENAME:6379"
srun --ntasks-per-node=1 bash -c '
    role="--address=$RAY_ADDRESS"
    [ "$SLURMD_NODENAME:6379" = "$RAY_ADDRESS" ] && role="--head --port=6379 --include-dashboard=false"
    exec ray start $role --node-ip-address="$(getent ahostsv4 "$SLURMD_NODENAME" | awk "NR == 1 {print \$1}")" --block
' &

# Workers are dealt out among the GPUs that Ray has when the daemon starts.
timeout 300 python -c "
import time, ray
ray.init()
while len(ray.nodes()) < $SLURM_JOB_NUM_NODES:
    time.sleep(1)"

exec ingestd run "$1"
