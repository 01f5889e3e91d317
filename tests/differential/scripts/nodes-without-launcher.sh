#!/bin/bash
# With no srun, Slurm runs it on the first node, and SPUR on each.
# sites: confined spur
#SBATCH --nodes=2
#SBATCH --output=/dev/null
#SBATCH --error=/dev/null

echo "no srun here" >>"script-$SLURM_NODEID.txt"
