#!/bin/bash
# Open MPI's launcher starts ranks on two nodes, and then again with ROCr's mask passed on.
# sites: confined
# needs: openmpi
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2

set -eo pipefail
launch() { "$OPENMPI/bin/mpirun" --bind-to none -n 2 "$@" | sort; }
launch sh -c 'gpus "rank $OMPI_COMM_WORLD_RANK"'
launch -x ROCR_VISIBLE_DEVICES sh -c 'gpus "rank $OMPI_COMM_WORLD_RANK with the mask"'
