#!/bin/bash
# One step starts a container on each node, and later steps work in it and remove it.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1

set -eo pipefail
srun sh -c 'docker run -d --name "box-$(hostname)" --hostname "in-$(hostname)" rig/busybox sleep 600' >/dev/null
srun sh -c 'docker exec "box-$(hostname)" hostname' | sort
srun sh -c 'docker rm -f "box-$(hostname)"' | sort
