#!/bin/bash
# MPICH's own launcher starts one rank on each of two nodes.
# sites: confined
# needs: mpich
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2

set -eo pipefail
"$MPICH/bin/mpiexec" -n 2 sh -c 'gpus "rank $PMI_RANK"' | sort
