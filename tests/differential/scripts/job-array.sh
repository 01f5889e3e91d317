#!/bin/bash
# An array of two runs one task at a time, and each picks its parameter by its index.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1
#SBATCH --array=0-1%1
#SBATCH --output=sweep-%A_%a.log

rates=(0.1 0.01)
gpus "task $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT at rate ${rates[SLURM_ARRAY_TASK_ID]}"
