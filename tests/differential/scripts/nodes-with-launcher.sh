#!/bin/bash
# The usual job on two nodes. The script runs on the first, and each task once. SPUR reads that from the word srun.
# Without errexit, SPUR 0.8 itself holds the second node for five more minutes, and then fails the job.
# before: set -e; export SHELLOPTS
# sites: confined spur
# ways: submit run
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --output=/dev/null
#SBATCH --error=/dev/null

echo script >>"script-$SLURM_NODEID.txt"
srun sh -c 'echo task >>"task-$SLURM_PROCID.txt"'
