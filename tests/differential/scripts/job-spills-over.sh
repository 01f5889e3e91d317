#!/bin/bash
# The job gives no node count, and asks for more GPUs than one node has.
#SBATCH --ntasks=9
#SBATCH --gpus=9

echo "$SLURM_JOB_NUM_NODES nodes run $SLURM_TASKS_PER_NODE tasks"
srun --ntasks=2 --ntasks-per-node=1 gpus | sort
