#!/bin/bash
# Both MPI launchers start two ranks on one node, and each rank picks a GPU by its local rank.
# sites: confined unconfined spur
# needs: hip mpich openmpi
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --ntasks=2

set -eo pipefail
"$MPICH/bin/mpiexec" -n 2 sh -c 'HIP_VISIBLE_DEVICES=$MPI_LOCALRANKID gpus "MPICH rank $PMI_RANK"' | sort
"$OPENMPI/bin/mpirun" --bind-to none -n 2 \
    sh -c 'HIP_VISIBLE_DEVICES=$OMPI_COMM_WORLD_LOCAL_RANK gpus "Open MPI rank $OMPI_COMM_WORLD_RANK"' | sort
